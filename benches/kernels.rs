//! The cases of `gcnn bench kernel presets`, under criterion. `cargo bench -- conv/.*/wgrad` runs some.

use std::time::Duration;

use criterion::{Criterion, SamplingMode, Throughput};
use gcnn::bench::kernel::{Rig, cases};
use gcnn::bench::{Contender, probe};
use gcnn::{DeviceInfo, Options};

fn main() -> gcnn::Result<()> {
    let mut criterion = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(2))
        .configure_from_args();
    let options = Options::default();
    let DeviceInfo { device, precision, .. } = probe(&options)?.device().clone();
    for alike in cases(device == "cpu").chunk_by(|a, b| a.name() == b.name()) {
        let mut group = criterion.benchmark_group(alike[0].name());
        group.sampling_mode(SamplingMode::Flat);
        for (kernel, pass) in alike.iter().flat_map(|&kernel| kernel.passes().iter().map(move |&pass| (kernel, pass))) {
            // Criterion's elements are floating-point operations here. A scan has none, and counts its tokens.
            let elements = Throughput::Elements(kernel.flops().max(kernel.size().tokens() as u64));
            group.throughput(kernel.bytes().map_or(elements, Throughput::BytesDecimal));
            // The rig is made when first needed, so that a case that is filtered out costs nothing.
            let mut rig = None;
            group.bench_function(format!("{device}-{precision}/{pass}/{kernel}"), |bencher| {
                let rig = rig.get_or_insert_with(|| Rig::new(kernel, pass, &options).expect("the device opens"));
                let mut run = || Duration::from_secs_f64(rig.run().expect("the kernel runs"));
                bencher.iter_custom(|runs| (0..runs).map(|_| run()).sum());
            });
        }
        group.finish();
    }
    criterion.final_summary();
    Ok(())
}
