// Drives a broker with Pulsar's Go admin client, and prints what each step gave as JSON.
// The namespace must have a topic "orders", whose subscription "s" has a backlog.
package main

import (
	"encoding/json"
	"log"
	"os"

	"github.com/apache/pulsar-client-go/pulsaradmin"
	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/utils"
)

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func main() {
	admin := must(pulsaradmin.NewClient(&pulsaradmin.Config{WebServiceURL: os.Args[1]}))
	tenant, filled := os.Args[2]+"-go", *must(utils.GetTopicName(os.Args[3]))
	space := tenant + "/space"
	namespace, topic := *must(utils.GetNamespaceName(space)), *must(utils.GetTopicName(space + "/parts"))
	namespaces, topics, subscriptions := admin.Namespaces(), admin.Topics(), admin.Subscriptions()
	seen := map[string]any{}

	seen["clusters"] = must(admin.Clusters().List())
	check(admin.Brokers().HealthCheck())
	check(admin.Tenants().Create(utils.TenantData{Name: tenant, AllowedClusters: []string{"standalone"}}))
	check(namespaces.CreateNsWithPolices(space, *utils.NewDefaultPolicies()))
	check(namespaces.SetRetention(space, utils.NewRetentionPolicies(10, 20)))
	check(namespaces.SetNamespaceMessageTTL(space, 60))
	check(namespaces.GrantNamespacePermission(namespace, "app", []utils.AuthAction{"consume"}))
	seen["policies"] = must(namespaces.GetPolicies(space))
	seen["strategy"] = must(namespaces.GetSchemaCompatibilityStrategy(namespace))

	check(topics.Create(topic, 2))
	check(topics.Update(topic, 3))
	check(topics.SetMessageTTL(topic, 30))
	check(subscriptions.Create(topic, "s", utils.Latest))
	partitioned, _, err := topics.List(namespace)
	seen["partitioned"] = must(partitioned, err)
	seen["retention"] = must(topics.GetRetention(topic, true))
	seen["partitionedStats"] = must(topics.GetPartitionedStats(topic, true))
	seen["lookup"] = must(topics.Lookup(filled))

	check(subscriptions.SkipMessages(filled, "s", 1))
	peeked := []string{}
	for _, message := range must(subscriptions.PeekMessages(filled, "s", 2)) {
		peeked = append(peeked, string(message.Payload))
	}
	seen["peeked"] = peeked
	check(subscriptions.ResetCursorToMessageID(filled, "s", must(topics.GetLastMessageID(filled))))
	seen["stats"] = must(topics.GetStats(filled))
	seen["internalStats"] = must(topics.GetInternalStats(filled))
	must(topics.CompactStatus(filled))
	check(topics.Unload(filled))

	schema := utils.PostSchemaPayload{SchemaType: "STRING", Properties: map[string]string{}}
	check(admin.Schemas().CreateSchemaByPayload(topic.String(), schema))
	seen["schemaType"] = must(admin.Schemas().GetSchemaInfo(topic.String())).Type

	check(topics.Delete(topic, false, false))
	check(namespaces.DeleteNamespace(space))
	check(admin.Tenants().Delete(tenant))
	check(json.NewEncoder(os.Stdout).Encode(seen))
}
