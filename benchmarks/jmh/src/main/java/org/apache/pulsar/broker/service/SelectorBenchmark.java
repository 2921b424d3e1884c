// In Pulsar's package, for the one Consumer constructor that needs no running broker.
package org.apache.pulsar.broker.service;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.concurrent.TimeUnit;
import org.openjdk.jmh.annotations.*;
import org.openjdk.jmh.infra.Blackhole;

/** The work of benchmarks/_cases.py, with the same names and keys, on Pulsar's own selector. */
@State(Scope.Thread)
@BenchmarkMode(Mode.AverageTime)
@OutputTimeUnit(TimeUnit.NANOSECONDS)
public class SelectorBenchmark {
    private static final int POINTS = 100;
    private static final int KEYS = 10_000;

    @Param("50")
    public int consumers;

    private final byte[][] keys = new byte[KEYS][];
    private final int[] slots = new int[KEYS];
    private final Consumer joiner = new Unconnected("joiner");
    private StickyKeyConsumerSelector selector;

    @Setup
    public void fill() {
        selector = new ConsistentHashingStickyKeyConsumerSelector(POINTS, /* reportImpact */ true);
        for (int number = 0; number < consumers; number++) {
            selector.addConsumer(new Unconnected("consumer-" + number)).join();
        }
        for (int number = 0; number < KEYS; number++) {
            keys[number] = ("order-" + number).getBytes(UTF_8);
            slots[number] = selector.makeStickyKeyHash(keys[number]);
        }
    }

    @Benchmark
    @OperationsPerInvocation(KEYS)
    public void key(Blackhole sink) {
        for (byte[] key : keys) {
            sink.consume(selector.select(key));
        }
    }

    @Benchmark
    @OperationsPerInvocation(KEYS)
    public void slot(Blackhole sink) {
        for (int slot : slots) {
            sink.consume(selector.select(slot));
        }
    }

    @Benchmark
    public void change(Blackhole sink) {
        read(selector.addConsumer(joiner).join().orElseThrow(), sink);
        read(selector.removeConsumer(joiner).orElseThrow(), sink);
    }

    private static void read(ImpactedConsumersResult impact, Blackhole sink) {
        impact.processUpdatedHashRanges((consumer, ranges, lostOrGained) -> sink.consume(ranges));
    }

    /** Consumer's own equals and hashCode ask its connection, and this one has none. */
    private static final class Unconnected extends Consumer {
        Unconnected(String name) {
            super(name, /* permits */ 0);
        }

        @Override
        public boolean equals(Object other) {
            return this == other;
        }

        @Override
        public int hashCode() {
            return consumerName().hashCode();
        }
    }
}
