//! Sets two builds' benchmark records side by side.

use serde::Serialize;
use serde_json::{Map, Value};

use super::Timing;

/// The keys that say what a record measured. All others are results, or describe the build and the machine.
const CASE_KEYS: [&str; 20] = [
    "bench",
    "optimizer",
    "case",
    "batch",
    "length",
    "vocab_size",
    "shape",
    "kernel",
    "pass",
    "variant",
    "fused",
    "rows",
    "inputs",
    "width",
    "inner",
    "taps",
    "gate",
    "words",
    "cluster",
    "parameters",
];

/// One build's times for one case.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Side {
    /// The median of its records' times.
    pub seconds: f64,
    /// As a share of `seconds`: the range of its records' times or their own typical spread, whichever is larger.
    /// One time alone has none.
    pub spread: Option<f64>,
    /// The number of its records.
    pub records: usize,
}

/// How the new build compares with the old.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// It is faster by more than the spread.
    Faster,
    /// It is slower by more than the spread.
    Slower,
    /// The difference is within the spread.
    Same,
    /// A side is missing, or has no spread.
    Unknown,
}

/// Both builds on one case.
#[derive(Debug, Serialize)]
pub struct Difference {
    /// The keys that say what was measured.
    pub case: Map<String, Value>,
    /// The old build's times, if it has any.
    pub old: Option<Side>,
    /// The new build's times, if it has any.
    pub new: Option<Side>,
    /// The new time over the old.
    pub ratio: Option<f64>,
    /// Whether the difference counts.
    pub verdict: Verdict,
}

/// `None` for a record that holds no time, or whose kernel gave a wrong result.
pub fn seconds(record: &Value) -> Option<f64> {
    let seconds = record["seconds"].as_f64().or(record["median_seconds"].as_f64());
    seconds.filter(|&seconds| seconds > 0.0 && record["bench"].is_string() && record["ok"] != false)
}

/// One entry for each case that either build has timed, in the order in which they first appear.
pub fn compare(old: &[Value], new: &[Value]) -> Vec<Difference> {
    let mut firsts: Vec<&Value> = Vec::new();
    for record in new.iter().chain(old).filter(|record| seconds(record).is_some()) {
        if !firsts.iter().any(|first| is_same_case(first, record)) {
            firsts.push(record);
        }
    }
    let difference = |first: &Value| {
        let [old, new] = [old, new].map(|records| Side::of(records.iter().filter(|other| is_same_case(first, other))));
        let both = old.as_ref().zip(new.as_ref());
        let described = ["model"].into_iter().chain(CASE_KEYS).filter(|&key| !first[key].is_null());
        Difference {
            case: described.map(|key| (key.to_owned(), first[key].clone())).collect(),
            ratio: both.map(|(old, new)| new.seconds / old.seconds),
            verdict: both.and_then(|(old, new)| judge(old, new)).unwrap_or(Verdict::Unknown),
            old,
            new,
        }
    };
    firsts.into_iter().map(difference).collect()
}

/// A latency's record is known by its model's name, since not every build adds the shape.
fn is_same_case(a: &Value, b: &Value) -> bool {
    let is_latency = a["bench"] == "latency";
    let key_for = |key| if is_latency && key == "shape" { "model" } else { key };
    CASE_KEYS.into_iter().map(key_for).all(|key| a[key] == b[key])
}

fn judge(old: &Side, new: &Side) -> Option<Verdict> {
    let noise = f64::max(old.spread? * old.seconds, new.spread? * new.seconds);
    Some(match new.seconds - old.seconds {
        change if change > noise => Verdict::Slower,
        change if change < -noise => Verdict::Faster,
        _ => Verdict::Same,
    })
}

impl Side {
    fn of<'a>(records: impl Iterator<Item = &'a Value>) -> Option<Side> {
        let timed = records.filter_map(|record| Some((seconds(record)?, record["spread"].as_f64())));
        let (times, spreads): (Vec<f64>, Vec<Option<f64>>) = timed.unzip();
        let slowest = times.iter().copied().reduce(f64::max)?;
        let fastest = times.iter().copied().reduce(f64::min)?;
        let Timing { median, runs, .. } = Timing::of(times);

        let between = (runs > 1).then(|| (slowest - fastest) / median);
        let spreads: Vec<f64> = spreads.into_iter().flatten().collect();
        let within = (!spreads.is_empty()).then(|| Timing::of(spreads).median);
        Some(Side { seconds: median, spread: between.into_iter().chain(within).reduce(f64::max), records: runs })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn records(rows: usize, times: &[f64], spread: Option<f64>) -> Vec<Value> {
        times.iter().map(|time| json!({"bench": "kernel", "rows": rows, "seconds": time, "spread": spread})).collect()
    }

    fn verdict(old: &[f64], new: &[f64], spread: Option<f64>) -> Verdict {
        compare(&records(8, old, spread), &records(8, new, spread))[0].verdict
    }

    #[test]
    fn only_a_difference_beyond_the_spread_is_marked() {
        assert_eq!(verdict(&[1.0], &[1.2], Some(0.1)), Verdict::Slower);
        assert_eq!(verdict(&[1.0], &[0.85], Some(0.1)), Verdict::Faster);
        assert_eq!(verdict(&[1.0], &[1.1], Some(0.1)), Verdict::Same);
        assert_eq!(verdict(&[1.0], &[2.0], None), Verdict::Unknown);
        // Runs that are each steady may still differ from one another.
        assert_eq!(verdict(&[0.9, 1.0, 1.2], &[1.2, 1.2, 1.2], Some(0.01)), Verdict::Same);
        assert_eq!(verdict(&[0.99, 1.0, 1.02], &[1.2, 1.2, 1.2], None), Verdict::Slower);
    }

    #[test]
    fn cases_are_paired_by_what_they_measure_and_a_wrong_result_has_no_time() {
        let old = [records(8, &[1.0], None), records(16, &[2.0], None)].concat();
        let mut new = [records(16, &[3.0], None), records(8, &[0.1], None)].concat();
        new[1]["ok"] = false.into();
        let ratios: Vec<_> =
            compare(&old, &new).iter().map(|found| (found.case["rows"].clone(), found.ratio)).collect();
        assert_eq!(ratios, [(json!(16), Some(1.5)), (json!(8), None)]);
    }
}
