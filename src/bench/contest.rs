//! Turns contenders into records: the JSON objects that every benchmark prints, and that reports are made from.

use serde_json::{Value, json};

use super::{Budget, Peak, Samples};
use crate::backend::DeviceInfo;
use crate::backend::tuning::Build;
use crate::error::Result;

/// The `implementation` of every record that is not a peer's.
pub const OURS: &str = "gcnn";

/// A model, a kernel or a peer that is ready to be timed.
pub trait Contender {
    /// Does the work once, and returns the time that it took.
    fn run(&mut self) -> Result<f64>;

    /// What was run and where, as a record without times. It is asked after the runs.
    fn record(&self) -> Value;
}

/// Times contenders that have the same task, and returns their records.
///
/// Each of ours gets its lead over the peers that ran its model, and over the baseline. That is the fastest LSTM of any
/// implementation or, if there is none, the first contender.
pub fn contest(contenders: &mut [&mut dyn Contender], budget: Budget) -> Result<Vec<Value>> {
    let samples = budget.take_turns(contenders.len(), |index| contenders[index].run())?;
    let with_times = |(contender, samples): (&&mut dyn Contender, &Samples)| {
        with_rates(merged(contender.record(), json!(samples.timing())))
    };
    let records: Vec<Value> = contenders.iter().zip(&samples).map(with_times).collect();

    let lstms = (0..records.len()).filter(|&index| records[index]["shape"]["layers"].get("lstm").is_some());
    let seconds = |index: usize| samples[index].timing().seconds;
    let baseline = lstms.min_by(|&a, &b| seconds(a).total_cmp(&seconds(b))).unwrap_or(0);
    let with_leads = |(own, record): (usize, &Value)| {
        let is_peer = |other: &Value| other["implementation"] != OURS && other["model"] == record["model"];
        let rivals =
            (0..records.len()).filter(|&other| other != own && (other == baseline || is_peer(&records[other])));
        let lead = |other: usize| {
            merged(json!({"over": name(&records[other], record)}), json!(samples[own].lead_over(&samples[other])))
        };
        let leads: Vec<Value> = rivals.map(lead).collect();
        if record["implementation"] == OURS { merged(record.clone(), json!({"leads": leads})) } else { record.clone() }
    };
    Ok(records.iter().enumerate().map(with_leads).collect())
}

/// What tells a contender from our `own`, such as `lstm-2048 in pytorch` or `avx2 int16`.
fn name(record: &Value, own: &Value) -> String {
    let text = |key: &str| record[key].as_str().unwrap_or_default();
    match (text("model"), text("implementation")) {
        ("", OURS) => format!("{} {}", text("variant"), text("precision")),
        (model, OURS) => model.to_owned(),
        (_, library) if record["model"] == own["model"] => library.to_owned(),
        (model, library) => format!("{model} in {library}"),
    }
}

fn with_rates(mut record: Value) -> Value {
    let number = |key: &str| record[key].as_f64();
    let rate =
        |amount: Option<f64>, unit: f64| Some(amount.filter(|&amount| amount > 0.0)? / unit / number("seconds")?);
    let tokens = number("batch").zip(number("length")).map(|(batch, length)| batch * length);
    let rates = [
        ("tokens_per_second", rate(tokens, 1.0)),
        ("tflops", rate(number("flops"), 1e12)),
        ("gbps", rate(number("bytes"), 1e9)),
        ("share_of_peak", rate(number("least_seconds"), 1.0)),
    ];
    for (key, rate) in rates.into_iter().filter(|(_, rate)| rate.is_some()) {
        record[key] = rate.into();
    }
    record
}

/// The keys of a record that say how near `peak` lets some launches come to their end, each with its FLOP and bytes.
pub fn limits(peak: Peak, launches: impl IntoIterator<Item = (u64, u64)>) -> Value {
    let (mut in_arithmetic, mut in_memory) = (0.0, 0.0);
    for (flops, bytes) in launches {
        let least = peak.least_seconds(flops, bytes);
        *if least > peak.least_seconds(flops, 0) { &mut in_memory } else { &mut in_arithmetic } += least;
    }
    let bound = if in_arithmetic >= in_memory { "arithmetic" } else { "memory" };
    json!({"peak": peak, "least_seconds": in_arithmetic + in_memory, "bound": bound})
}

/// The keys of a record that name the device, its driver and this build.
pub fn setting(info: &DeviceInfo) -> Value {
    let DeviceInfo { device, name, precision, kernels, threads, driver, tuning, .. } = info;
    let Build { version, commit, .. } = Build::current();
    json!({
        "implementation": OURS, "device": device, "device_name": name, "precision": precision, "kernels": kernels,
        "threads": threads, "driver": driver, "tuning": tuning.as_ref().map(|table| &table.hash),
        "version": version, "commit": commit,
    })
}

/// The keys of both objects. Where both have one, the second wins.
pub fn merged(mut record: Value, more: Value) -> Value {
    more.as_object().into_iter().flatten().for_each(|(key, value)| record[key] = value.clone());
    record
}
