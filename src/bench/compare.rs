//! Sets two lists of records side by side: two builds', or a peer's and ours.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::kernel::SIZE_NAMES;
use super::{Lead, Verdict, median};

/// With a kernel's sizes, these keys say what a record measured. A model is known by its shape, whatever its name.
const CASE_KEYS: [&str; 13] = [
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
    "gate",
    "cluster",
];
/// These tell cases apart only if one list has several values. Otherwise they are what is being compared.
const CONTENDER_KEYS: [&str; 2] = ["implementation", "precision"];

/// One list's times for one case.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Side {
    /// The median of its records' times.
    pub seconds: f64,
    /// The range that holds all of their intervals. One time alone has none.
    pub interval: Option<[f64; 2]>,
    /// The number of its records.
    pub records: usize,
}

/// Both lists on one case.
#[derive(Debug, Serialize)]
pub struct Difference {
    /// The keys that say what was measured.
    pub case: Map<String, Value>,
    /// The first list's times, if it has any.
    pub old: Option<Side>,
    /// The second's.
    pub new: Option<Side>,
    /// The new time over the old.
    pub ratio: Option<f64>,
    /// The ratios that both sides' intervals allow.
    pub interval: Option<[f64; 2]>,
    /// How the new compares with the old.
    pub verdict: Verdict,
}

/// `None` for a record that holds no time, or whose kernel gave a wrong result.
pub fn seconds(record: &Value) -> Option<f64> {
    record["seconds"].as_f64().filter(|&seconds| seconds > 0.0 && record["bench"].is_string() && record["ok"] != false)
}

/// One entry for each case that either list has timed, in the order in which they first appear.
pub fn compare(old: &[Value], new: &[Value]) -> Vec<Difference> {
    let varies = |key: &&str| [old, new].iter().any(|list| list.iter().any(|record| record[key] != list[0][key]));
    let keys: Vec<&str> =
        CASE_KEYS.into_iter().chain(SIZE_NAMES).chain(CONTENDER_KEYS.into_iter().filter(varies)).collect();
    let is_same_case = |a: &Value, b: &Value| keys.iter().all(|key| a[key] == b[key]);
    let mut firsts: Vec<&Value> = Vec::new();
    for record in new.iter().chain(old).filter(|record| seconds(record).is_some()) {
        if !firsts.iter().any(|first| is_same_case(first, record)) {
            firsts.push(record);
        }
    }
    let difference = |first: &Value| {
        let [old, new] = [old, new].map(|records| Side::of(records.iter().filter(|other| is_same_case(first, other))));
        let both = old.as_ref().zip(new.as_ref());
        let intervals = both.and_then(|(old, new)| old.interval.zip(new.interval));
        let interval = intervals.map(|([old_low, old_high], [low, high])| [low / old_high, high / old_low]);
        let ratio = both.map(|(old, new)| new.seconds / old.seconds);
        // The new side's lead is the inverse of that ratio.
        let lead = Lead::new(ratio.map_or(1.0, f64::recip), interval.map(|[low, high]| [high.recip(), low.recip()]));
        let described = ["model"].iter().chain(&keys).filter(|key| !first[key].is_null());
        let case = described.map(|&key| (key.to_owned(), first[key].clone())).collect();
        Difference { case, ratio, interval, verdict: lead.verdict, old, new }
    };
    firsts.into_iter().map(difference).collect()
}

impl Side {
    fn of<'a>(records: impl Iterator<Item = &'a Value>) -> Option<Side> {
        let (mut times, mut bounds) = (Vec::new(), Vec::new());
        for (time, record) in records.filter_map(|record| Some((seconds(record)?, record))) {
            times.push(time);
            bounds.push(time);
            bounds.extend(<[f64; 2]>::deserialize(&record["interval"]).into_iter().flatten());
        }
        let ends = [bounds.iter().copied().reduce(f64::min)?, bounds.iter().copied().reduce(f64::max)?];
        Some(Side { seconds: median(&times), interval: (bounds.len() > 1).then_some(ends), records: times.len() })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn records(rows: usize, times: &[f64], margin: Option<f64>) -> Vec<Value> {
        let record = |time: &f64| {
            let interval = margin.map(|margin| [time - margin, time + margin]);
            json!({"bench": "kernel", "rows": rows, "seconds": time, "interval": interval})
        };
        times.iter().map(record).collect()
    }

    fn verdict(old: &[f64], new: &[f64], margin: Option<f64>) -> Verdict {
        compare(&records(8, old, margin), &records(8, new, margin))[0].verdict
    }

    #[test]
    fn only_a_difference_beyond_the_intervals_is_marked() {
        assert_eq!(verdict(&[1.0], &[1.2], Some(0.05)), Verdict::Slower);
        assert_eq!(verdict(&[1.0], &[0.85], Some(0.05)), Verdict::Faster);
        assert_eq!(verdict(&[1.0], &[1.09], Some(0.05)), Verdict::Same);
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

    #[test]
    fn a_peer_stands_beside_us_only_with_the_same_shape() {
        let record = |implementation: &str, embed: usize, seconds: f64| {
            json!({"bench": "latency", "model": "lstm-small", "shape": {"embed": embed},
                "implementation": implementation, "seconds": seconds})
        };
        let ratios = |old: &[Value], new: &[Value]| Vec::from_iter(compare(old, new).iter().map(|found| found.ratio));
        assert_eq!(ratios(&[record("gcnn", 128, 1.0)], &[record("pytorch", 128, 3.0)]), [Some(3.0)]);
        assert_eq!(ratios(&[record("gcnn", 128, 1.0)], &[record("pytorch", 64, 3.0)]), [None, None]);
        let both = |seconds| [record("gcnn", 128, seconds), record("pytorch", 128, 3.0)];
        assert_eq!(ratios(&both(1.0), &both(0.5)), [Some(0.5), Some(1.0)]);
    }
}
