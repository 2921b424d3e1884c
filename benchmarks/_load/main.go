// Publishes messages with Pulsar's Go client, then consumes them, and prints the
// seconds that each phase took.
package main

import (
	"context"
	"encoding/binary"
	"flag"
	"fmt"
	"log"
	"sync"
	"sync/atomic"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	pulsarlog "github.com/apache/pulsar-client-go/pulsar/log"
)

const size, consumers = 100, 4

var (
	url     = flag.String("url", "", "the broker")
	topic   = flag.String("topic", "", "a new topic")
	count   = flag.Int("count", 0, "how many messages")
	keys    = flag.Int("keys", 1000, "how many keys")
	batched = flag.Bool("batched", false, "batch by key")
	keep    = flag.Bool("keep", false, "leave the messages as a backlog")
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	flag.Parse()
	client := must(pulsar.NewClient(pulsar.ClientOptions{URL: *url, Logger: pulsarlog.DefaultNopLogger()}))
	subscribe(client, 0).Close()
	fmt.Println(publish(client).Seconds())
	if !*keep {
		fmt.Println(consume(client).Seconds())
	}
}

func subscribe(client pulsar.Client, number int) pulsar.Consumer {
	return must(client.Subscribe(pulsar.ConsumerOptions{
		Topic:            *topic,
		SubscriptionName: "benchmark",
		Name:             fmt.Sprint("consumer-", number),
		Type:             pulsar.KeyShared,
	}))
}

// publish ends when every message has its receipt.
func publish(client pulsar.Client) time.Duration {
	options := pulsar.ProducerOptions{Topic: *topic, DisableBatching: !*batched, MaxPendingMessages: 1000}
	if *batched {
		options.BatcherBuilderType = pulsar.KeyBasedBatchBuilder
		options.MaxPendingMessages = 10000
	}
	producer := must(client.CreateProducer(options))
	var receipts sync.WaitGroup
	receipts.Add(*count)
	began := time.Now()
	for number := range *count {
		message := &pulsar.ProducerMessage{Key: fmt.Sprint("key-", number%*keys), Payload: make([]byte, size)}
		binary.BigEndian.PutUint64(message.Payload[size-8:], uint64(number))
		producer.SendAsync(context.Background(), message, func(id pulsar.MessageID, _ *pulsar.ProducerMessage, err error) {
			must(id, err)
			receipts.Done()
		})
	}
	receipts.Wait()
	return time.Since(began)
}

// consume ends when every message has come at least once.
func consume(client pulsar.Client) time.Duration {
	seen := make([]atomic.Bool, *count)
	var missing sync.WaitGroup
	missing.Add(*count)
	began := time.Now()
	var members []pulsar.Consumer
	for number := range consumers {
		members = append(members, subscribe(client, number))
	}
	for _, consumer := range members {
		go func() {
			for message := range consumer.Chan() {
				must(0, consumer.Ack(message.Message))
				if !seen[binary.BigEndian.Uint64(message.Payload()[size-8:])].Swap(true) {
					missing.Done()
				}
			}
		}()
	}
	missing.Wait()
	return time.Since(began)
}
