//! Each kernel at the paper's shapes, on the first GPU or else on the CPU. `cargo bench -- conv/.*/wgrad` runs some.

use std::time::Duration;

use criterion::measurement::{Measurement, ValueFormatter};
use criterion::{Criterion, SamplingMode, Throughput};
use gcnn::bench::kernel::paper::{Amount, benchmarks};

/// Seconds as the backend measures them, with throughput in the units that kernels are compared in.
struct KernelSeconds;

impl Measurement for KernelSeconds {
    type Intermediate = ();
    type Value = Duration;

    fn start(&self) {}

    fn end(&self, (): ()) -> Duration {
        unreachable!("every benchmark times itself")
    }

    fn add(&self, first: &Duration, second: &Duration) -> Duration {
        *first + *second
    }

    fn zero(&self) -> Duration {
        Duration::ZERO
    }

    fn to_f64(&self, time: &Duration) -> f64 {
        time.as_secs_f64() * 1e9
    }

    fn formatter(&self) -> &dyn ValueFormatter {
        self
    }
}

/// Values come in as nanoseconds.
impl ValueFormatter for KernelSeconds {
    fn scale_values(&self, typical: f64, values: &mut [f64]) -> &'static str {
        let (divisor, unit) = if typical < 1e6 { (1e3, "µs") } else { (1e6, "ms") };
        values.iter_mut().for_each(|value| *value /= divisor);
        unit
    }

    fn scale_throughputs(&self, _typical: f64, throughput: &Throughput, values: &mut [f64]) -> &'static str {
        let (amount, unit) = match *throughput {
            Throughput::Elements(flops) => (flops as f64 / 1e3, "TFLOP/s"),
            Throughput::BytesDecimal(bytes) => (bytes as f64, "GB/s"),
            _ => unreachable!("no benchmark counts anything else"),
        };
        values.iter_mut().for_each(|value| *value = amount / *value);
        unit
    }

    fn scale_for_machines(&self, _values: &mut [f64]) -> &'static str {
        "ns"
    }
}

fn main() -> gcnn::Result<()> {
    let mut criterion = Criterion::default()
        .with_measurement(KernelSeconds)
        .sample_size(10)
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(2))
        .configure_from_args();
    let mut benchmarks = benchmarks()?.into_iter().peekable();
    while let Some(name) = benchmarks.peek().map(|benchmark| benchmark.group) {
        let mut group = criterion.benchmark_group(name);
        group.sampling_mode(SamplingMode::Flat);
        while let Some(mut benchmark) = benchmarks.next_if(|benchmark| benchmark.group == name) {
            group.throughput(match benchmark.amount.expect("the paper has no scan") {
                Amount::Flops(flops) => Throughput::Elements(flops),
                Amount::Bytes(bytes) => Throughput::BytesDecimal(bytes),
            });
            group.bench_function(benchmark.name.clone(), |bencher| {
                let mut time = benchmark.timer().expect("the device opens");
                bencher.iter_custom(|runs| time(runs).expect("the kernel runs"));
            });
        }
        group.finish();
    }
    criterion.final_summary();
    Ok(())
}
