"""One Kafka node, broker and KRaft controller both."""

import base64
import time
import uuid

from tests.peers.jvm import HOST, PATIENCE, JavaServer, free_ports, run, write_properties

STORE_PASSWORD = "for-tests-only"

QUICK = {
    "auto.create.topics.enable": False,
    "offsets.topic.num.partitions": 1,
    "offsets.topic.replication.factor": 1,
    "transaction.state.log.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 100,
    "group.consumer.min.heartbeat.interval.ms": 100,
    "group.consumer.heartbeat.interval.ms": 200,
    "group.consumer.min.session.timeout.ms": 1000,
    "group.consumer.session.timeout.ms": 6000,
    "group.consumer.assignment.interval.ms": 0,
    "log.cleaner.backoff.ms": 100,
    "log.cleaner.dedupe.buffer.size": 8 << 20,
    "log.initial.task.delay.ms": 100,
    "log.retention.check.interval.ms": 500,
    # A killed broker can register again only once its session has run out.
    "broker.heartbeat.interval.ms": 500,
    "broker.session.timeout.ms": 5000,
}


class Kafka(JavaServer):
    name = "kafka"
    username = "billing"
    password = "correct-horse-battery"

    def __init__(self, folder, settings):
        super().__init__(folder)
        addresses = [f"{HOST}:{port}" for port in free_ports(4)]
        self.address, self.sasl_address, self.tls_address, controller = addresses
        self.ca_file = self.folder / "ca.pem"
        self._config = self.folder / "server.properties"
        self._starts = 0
        write_properties(self._config, QUICK | self._network(controller) | self._tls() | settings)
        cluster = base64.urlsafe_b64encode(b"keyshared-tests!").decode().rstrip("=")
        format_storage = ["format", "--cluster-id", cluster, "--config", self._config]
        run(*self._java, "kafka.tools.StorageTool", *format_storage, "--ignore-formatted")

    def start(self):
        self._starts += 1
        return super().start()

    def admin(self):
        from confluent_kafka.admin import AdminClient

        return AdminClient({"bootstrap.servers": self.address, "log_level": 2})

    def create_topic(self, partitions=1, **config):
        """Returns its fresh name. In `config`, cleanup_policy stands for cleanup.policy."""
        from confluent_kafka import KafkaException, TopicPartition
        from confluent_kafka.admin import NewTopic, OffsetSpec

        name = f"topic-{uuid.uuid4().hex[:12]}"
        config = {setting.replace("_", "."): str(value) for setting, value in config.items()}
        admin = self.admin()
        admin.create_topics([NewTopic(name, partitions, config=config)])[name].result(PATIENCE)
        # The controller answers before the broker leads the partitions.
        ends = {TopicPartition(name, number): OffsetSpec.latest() for number in range(partitions)}
        deadline = time.monotonic() + PATIENCE
        while True:
            try:
                for answer in admin.list_offsets(ends).values():
                    answer.result(PATIENCE)
                return name
            except KafkaException:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.02)

    def _network(self, controller):
        clients = (
            f"PLAINTEXT://{self.address},SASL_PLAINTEXT://{self.sasl_address},"
            f"SSL://{self.tls_address}"
        )
        return {
            "node.id": 1,
            "process.roles": "broker,controller",
            "log.dirs": self.folder / "data",
            "listeners": f"{clients},CONTROLLER://{controller}",
            "advertised.listeners": f"{clients},CONTROLLER://{controller}",
            "listener.security.protocol.map": (
                "PLAINTEXT:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT,SSL:SSL,CONTROLLER:PLAINTEXT"
            ),
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": f"1@{controller}",
            "sasl.enabled.mechanisms": "PLAIN",
            "listener.name.sasl_plaintext.plain.sasl.jaas.config": (
                "org.apache.kafka.common.security.plain.PlainLoginModule required "
                f'user_{self.username}="{self.password}";'
            ),
        }

    def _tls(self):
        """Makes a certificate that is its own authority."""
        store = self.folder / "server.p12"
        store.unlink(missing_ok=True)
        entry = ["-keystore", store, "-storepass", STORE_PASSWORD, "-alias", "kafka"]
        subject = ["-dname", f"CN={HOST}", "-ext", f"san=ip:{HOST}"]
        run("keytool", "-genkeypair", *entry, "-keyalg", "EC", *subject)
        run("keytool", "-exportcert", *entry, "-rfc", "-file", self.ca_file)
        return {
            "ssl.keystore.type": "PKCS12",
            "ssl.keystore.location": store,
            "ssl.keystore.password": STORE_PASSWORD,
        }

    def _arguments(self):
        return ["-Xmx1g", "kafka.Kafka", self._config]

    def _is_ready(self):
        return self.log.count("Kafka Server started") == self._starts


def running_kafka(folder, **settings):
    """In `settings`, offset_metadata_max_bytes stands for offset.metadata.max.bytes."""
    settings = {name.replace("_", "."): value for name, value in settings.items()}
    return Kafka(folder, settings).running()
