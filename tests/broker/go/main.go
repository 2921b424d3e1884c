// Pulsar's Go client, worked by the commands that ../remote.py describes.
package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"reflect"
	"strconv"
	"strings"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
)

var codecs = map[string]pulsar.CompressionType{
	"LZ4": pulsar.LZ4, "ZLIB": pulsar.ZLib, "ZSTD": pulsar.ZSTD, "SNAPPY": pulsar.SNAPPY,
}

var subscriptionTypes = map[string]pulsar.SubscriptionType{
	"Exclusive": pulsar.Exclusive, "Failover": pulsar.Failover,
	"Shared": pulsar.Shared, "Key_Shared": pulsar.KeyShared,
}

var accessModes = map[string]pulsar.ProducerAccessMode{
	"Exclusive": pulsar.ProducerAccessModeExclusive,
}

type arguments map[string]string

func (a arguments) has(name string) bool { return a[name] != "" }

// number is zero, the client's default for every option, if the argument is missing.
func (a arguments) number(name string) int {
	number, _ := strconv.Atoi(a[name])
	return number
}

func (a arguments) schema() pulsar.Schema {
	if a.has("strings") {
		return pulsar.NewStringSchema(nil)
	}
	if a.has("avro") {
		return pulsar.NewAvroSchema(a["avro"], nil)
	}
	return nil
}

type consumer struct {
	pulsar.Consumer
	strings bool
}

type remote struct {
	client    pulsar.Client
	producers []pulsar.Producer
	consumers []consumer
	readers   []pulsar.Reader
	messages  []pulsar.Message
	sends     []chan error
}

func main() {
	client, err := pulsar.NewClient(pulsar.ClientOptions{URL: os.Args[1]})
	if err != nil {
		log.Fatal(err)
	}
	r := remote{client: client}
	lines := bufio.NewScanner(os.Stdin)
	lines.Buffer(nil, 64<<20)
	for lines.Scan() {
		words, a := strings.Split(lines.Text(), " "), arguments{}
		for _, word := range words[1:] {
			name, value, _ := strings.Cut(word, "=")
			a[name] = value
		}
		if reply, err := r.run(words[0], a); err != nil {
			fmt.Println("error", strings.ReplaceAll(err.Error(), "\n", " "))
		} else {
			fmt.Println("ok", reply)
		}
	}
}

func (r *remote) run(command string, a arguments) (any, error) {
	switch command {
	case "producer":
		return r.createProducer(a)
	case "consumer":
		return r.subscribe(a)
	case "reader":
		return r.createReader(a)
	case "read":
		return r.read(r.readers[a.number("reader")])
	case "table":
		return r.table(a["topic"])
	case "transactions":
		_, err := pulsar.NewClient(pulsar.ClientOptions{URL: os.Args[1], EnableTransaction: true})
		return "", err
	case "close_producer":
		r.producers[a.number("producer")].Close()
		return "", nil
	case "send":
		r.send(r.producers[a.number("producer")], a)
		return "", nil
	case "flush":
		return "", r.flush(r.producers[a.number("producer")])
	}
	c := r.consumers[a.number("consumer")]
	switch command {
	case "receive":
		return r.receive(c, time.Duration(a.number("milliseconds"))*time.Millisecond)
	case "ack":
		return "", c.Ack(r.messages[a.number("message")])
	case "ack_through":
		return "", c.AckCumulative(r.messages[a.number("message")])
	case "nack":
		c.Nack(r.messages[a.number("message")])
		return "", nil
	case "seek":
		if a.has("message") {
			return "", c.Seek(r.messages[a.number("message")].ID())
		}
		return "", c.SeekByTime(time.UnixMilli(1))
	case "close":
		c.Close()
		return "", nil
	}
	return "", fmt.Errorf("no such command: %s", command)
}

func (r *remote) createProducer(a arguments) (int, error) {
	options := pulsar.ProducerOptions{
		Topic:              a["topic"],
		Name:               a["name"],
		Schema:             a.schema(),
		CompressionType:    codecs[a["codec"]],
		DisableBatching:    a.has("unbatched"),
		ProducerAccessMode: accessModes[a["access"]],
		EnableChunking:     a.has("chunks"),
	}
	if a.has("batch") {
		options.BatchingMaxMessages = uint(a.number("batch"))
		options.BatchingMaxPublishDelay = time.Hour
	}
	if a.has("by_key") {
		options.BatcherBuilderType = pulsar.KeyBasedBatchBuilder
	}
	producer, err := r.client.CreateProducer(options)
	r.producers = append(r.producers, producer)
	return len(r.producers) - 1, err
}

func (r *remote) subscribe(a arguments) (int, error) {
	options := pulsar.ConsumerOptions{
		Topic:                          a["topic"],
		Name:                           a["name"],
		Schema:                         a.schema(),
		SubscriptionName:               "test",
		Type:                           subscriptionTypes[a["type"]],
		SubscriptionInitialPosition:    pulsar.SubscriptionPositionEarliest,
		ReceiverQueueSize:              a.number("queue"),
		NackRedeliveryDelay:            10 * time.Millisecond,
		EnableBatchIndexAcknowledgment: true,
		AckWithResponse:                a.has("receipts"),
	}
	if a.has("pattern") {
		options.Topic, options.TopicsPattern = "", a["topic"]
	}
	if a.has("dead_letters") {
		options.DLQ = &pulsar.DLQPolicy{
			DeadLetterTopic: a["dead_letters"],
			MaxDeliveries:   uint32(a.number("deliveries")),
		}
	}
	subscribed, err := r.client.Subscribe(options)
	r.consumers = append(r.consumers, consumer{subscribed, a.has("strings")})
	return len(r.consumers) - 1, err
}

func (r *remote) createReader(a arguments) (int, error) {
	start := pulsar.EarliestMessageID()
	if a.has("after") {
		start = r.messages[a.number("after")].ID()
	}
	reader, err := r.client.CreateReader(pulsar.ReaderOptions{
		Topic: a["topic"], StartMessageID: start, ReadCompacted: a.has("compacted"),
	})
	r.readers = append(r.readers, reader)
	return len(r.readers) - 1, err
}

func (r *remote) read(reader pulsar.Reader) (string, error) {
	if !reader.HasNext() {
		return "", nil
	}
	timeout, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	message, err := reader.Next(timeout)
	if err != nil {
		return "", err
	}
	return r.describe(message, false)
}

func (r *remote) table(topic string) (string, error) {
	view, err := r.client.CreateTableView(pulsar.TableViewOptions{
		Topic: topic, Schema: pulsar.NewStringSchema(nil), SchemaValueType: reflect.TypeOf(new(string)),
	})
	if err != nil {
		return "", err
	}
	defer view.Close()
	var rows []string
	for key, value := range view.Entries() {
		rows = append(rows, key+"="+*value.(*string))
	}
	return strings.Join(rows, " "), nil
}

func (r *remote) send(producer pulsar.Producer, a arguments) {
	message := &pulsar.ProducerMessage{Key: a["key"]}
	if a.has("strings") {
		message.Value = a["value"]
	} else {
		message.Payload = []byte(a["value"])
	}
	receipt := make(chan error, 1)
	r.sends = append(r.sends, receipt)
	producer.SendAsync(context.Background(), message,
		func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) { receipt <- err })
}

func (r *remote) flush(producer pulsar.Producer) error {
	err := producer.Flush()
	for _, receipt := range r.sends {
		err = errors.Join(err, <-receipt)
	}
	r.sends = nil
	return err
}

func (r *remote) receive(c consumer, patience time.Duration) (string, error) {
	timeout, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	message, err := c.Receive(timeout)
	if errors.Is(err, context.DeadlineExceeded) {
		return "", nil
	} else if err != nil {
		return "", err
	}
	return r.describe(message, c.strings)
}

func (r *remote) describe(message pulsar.Message, isString bool) (string, error) {
	r.messages = append(r.messages, message)
	value := string(message.Payload())
	if isString {
		var decoded *string
		if err := message.GetSchemaValue(&decoded); err != nil {
			return "", err
		}
		value = *decoded
	}
	return fmt.Sprintf("%d %d %d %s %s", len(r.messages)-1, message.ID().EntryID(),
		message.RedeliveryCount(), message.Key(), value), nil
}
