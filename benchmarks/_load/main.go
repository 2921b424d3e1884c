// Publishes messages with Pulsar's Go client, then consumes them, and prints the
// seconds that each phase took. With -rate it does both at once, and prints the
// median and the 99th percentile of the seconds from when a send was due to its arrival.
package main

import (
	"context"
	"encoding/binary"
	"flag"
	"fmt"
	"log"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	pulsarlog "github.com/apache/pulsar-client-go/pulsar/log"
)

const size = 100

var started = time.Now()

var (
	url       = flag.String("url", "", "the broker")
	topic     = flag.String("topic", "", "a new topic")
	count     = flag.Int("count", 0, "how many messages")
	keys      = flag.Int("keys", 1000, "how many keys")
	consumers = flag.Int("consumers", 4, "how many consumers")
	rate      = flag.Int("rate", 0, "messages a second, with the consumers connected")
	batched   = flag.Bool("batched", false, "batch by key")
	keep      = flag.Bool("keep", false, "leave the messages as a backlog")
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
	defer client.Close()
	if *rate > 0 {
		members := subscribe(client, *consumers)
		var publishing sync.WaitGroup
		publishing.Add(1)
		go func() {
			defer publishing.Done()
			publish(client)
		}()
		delays := consume(members)
		publishing.Wait()
		slices.Sort(delays)
		fmt.Println(delays[*count/2].Seconds(), delays[*count*99/100].Seconds())
		return
	}
	subscribe(client, 1)[0].Close()
	fmt.Println(publish(client).Seconds())
	if !*keep {
		began := time.Now()
		consume(subscribe(client, *consumers))
		fmt.Println(time.Since(began).Seconds())
	}
}

func subscribe(client pulsar.Client, consumers int) (members []pulsar.Consumer) {
	for number := range consumers {
		members = append(members, must(client.Subscribe(pulsar.ConsumerOptions{
			Topic:            *topic,
			SubscriptionName: "benchmark",
			Name:             fmt.Sprint("consumer-", number),
			Type:             pulsar.KeyShared,
		})))
	}
	return members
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
		if *rate > 0 {
			due := began.Add(time.Duration(number) * time.Second / time.Duration(*rate))
			time.Sleep(time.Until(due))
			binary.BigEndian.PutUint64(message.Payload, uint64(due.Sub(started)))
		}
		producer.SendAsync(context.Background(), message, func(id pulsar.MessageID, _ *pulsar.ProducerMessage, err error) {
			must(id, err)
			receipts.Done()
		})
	}
	receipts.Wait()
	return time.Since(began)
}

// consume ends when every message has come at least once. It returns how long each
// took from the time that it carries.
func consume(members []pulsar.Consumer) []time.Duration {
	seen := make([]atomic.Bool, *count)
	delays := make([]time.Duration, *count)
	var missing sync.WaitGroup
	missing.Add(*count)
	for _, consumer := range members {
		go func() {
			for message := range consumer.Chan() {
				must(0, consumer.Ack(message.Message))
				number := binary.BigEndian.Uint64(message.Payload()[size-8:])
				if !seen[number].Swap(true) {
					due := time.Duration(binary.BigEndian.Uint64(message.Payload()))
					delays[number] = time.Since(started) - due
					missing.Done()
				}
			}
		}()
	}
	missing.Wait()
	return delays
}
