//! Plots of records. A model or a kernel has one colour, an implementation has one dash, and bands are intervals.

use gcnn::bench::Peak;
use gcnn::bench::contest::OURS;
use gcnn::plot::{Axis, Chart, Curve};
use serde::Deserialize;
use serde_json::Value;

use super::record::{describe_contender, describe_setting, describe_sizes, distinct, interval, joined, plain};

const BANDS: &str = "Points are medians, and bands are their 95% confidence intervals.";
/// The last colour of the palette is black.
const ROOF_COLOUR: usize = 6;

/// The sweep or, without one, the cases that score one sequence.
pub(super) fn latency(records: &[Value]) -> Chart {
    let has_sweep = records.iter().any(|record| record["case"] == "sweep");
    let is_shown = |record: &&Value| match has_sweep {
        true => record["case"] == "sweep",
        false => record["case"] == "sentence" || record["case"] == "responsiveness",
    };
    let shown: Vec<&Value> = records.iter().filter(is_shown).collect();
    let has_batches = shown.iter().any(|record| record["batch"] != 1);
    let subject = |record: &Value| {
        let batch = if has_batches { format!(", batch {}", plain(&record["batch"])) } else { String::new() };
        plain(&record["model"]) + &batch
    };
    let models = shown.iter().map(|record| {
        let [model, parameters, words] = ["model", "parameters", "vocab_size"].map(|key| plain(&record[key]));
        format!("{model} has {parameters} parameters and {words} words.")
    });
    Chart {
        title: "The time to score a text".into(),
        x: Axis { label: "tokens in a sequence", logarithmic: true },
        y: Axis { label: "milliseconds", logarithmic: true },
        curves: curves(&shown, subject, |record| record["length"].as_f64(), |_, seconds| 1e3 * seconds),
        caption: vec![settings(&shown), joined(distinct(models), " "), BANDS.into()],
    }
}

/// Every record with arithmetic whose device's peak was measured, and each peer's beside it.
pub(super) fn roofline(records: &[Value]) -> Chart {
    let subject = |record: &Value| joined(["model", "kernel", "pass"].map(|key| plain(&record[key])), " ");
    // A peer's bytes are unknown, so it stands at the intensity of our record of the same work.
    let intensity = |record: &Value| {
        let is_same =
            |own: &&Value| subject(own) == subject(record) && describe_sizes(&[own]) == describe_sizes(&[record]);
        let own = [record].into_iter().chain(records.iter().filter(is_same)).find(|own| own["peak"].is_object())?;
        Some(own["flops"].as_f64()? / own["bytes"].as_f64()?).filter(|intensity| intensity.is_normal())
    };
    let shown: Vec<&Value> = records.iter().filter(|record| intensity(record).is_some()).collect();
    let rate = |record: &Value, seconds: f64| record["flops"].as_f64().unwrap_or_default() / seconds / 1e12;
    let mut curves = curves(&shown, subject, intensity, rate);

    let intensities = || shown.iter().filter_map(|record| intensity(record));
    let (least, most) = (intensities().fold(f64::MAX, f64::min), intensities().fold(0.0, f64::max));
    curves.extend(roofs(&shown, [least, most]));

    let sizes = distinct(shown.iter().map(|record| subject(record))).into_iter().map(|name| {
        let own: Vec<&Value> = shown.iter().copied().filter(|record| subject(record) == name).collect();
        format!("{name}: {}.", describe_sizes(&own))
    });
    Chart {
        title: "Roofline".into(),
        x: Axis { label: "FLOP for each byte of operands and results", logarithmic: true },
        y: Axis { label: "TFLOP/s", logarithmic: true },
        caption: [settings(&shown)].into_iter().chain(sizes).chain([BANDS.into()]).collect(),
        curves,
    }
}

/// The device's limit in each precision, over a little more than this range of intensities.
fn roofs(records: &[&Value], [least, most]: [f64; 2]) -> Vec<Curve> {
    let mut curves: Vec<Curve> = Vec::new();
    for record in records {
        let label = format!("the limit in {}", plain(&record["precision"]));
        let Ok(Peak { flops_per_second, bytes_per_second }) = Peak::deserialize(&record["peak"]) else { continue };
        if curves.iter().all(|curve| curve.label != label) {
            let ridge = flops_per_second / bytes_per_second;
            let corners = [least.min(ridge) / 2.0, ridge, most.max(ridge) * 2.0];
            let points = corners.map(|x| (x, flops_per_second.min(x * bytes_per_second) / 1e12)).to_vec();
            curves.push(Curve { label, points, colour: Some(ROOF_COLOUR), dash: curves.len(), ..Curve::default() });
        }
    }
    curves
}

/// One curve for each subject and implementation. `y` turns a time into a height.
fn curves(
    records: &[&Value],
    subject: impl Fn(&Value) -> String,
    x: impl Fn(&Value) -> Option<f64>,
    y: impl Fn(&Value, f64) -> f64,
) -> Vec<Curve> {
    // A peer's form may differ from point to point, and ours differ only if they were asked to.
    let implementation = |record: &Value| match record["implementation"] == OURS {
        true => describe_contender(record),
        false => plain(&record["implementation"]),
    };
    let subjects = distinct(records.iter().map(|record| subject(record)));
    let implementations = distinct(records.iter().map(|record| implementation(record)));
    let mut curves = Vec::new();
    for (colour, name) in subjects.iter().enumerate() {
        for (dash, by) in implementations.iter().enumerate() {
            let own = records.iter().filter(|record| subject(record) == *name && implementation(record) == *by);
            let mut placed: Vec<_> =
                own.filter_map(|&record| Some((x(record)?, record["seconds"].as_f64()?, record))).collect();
            placed.sort_by(|a, b| a.0.total_cmp(&b.0));
            let band =
                placed.iter().filter_map(|&(x, _, record)| Some((x, interval(record)?.map(|end| y(record, end)))));
            let points = placed.iter().map(|&(x, seconds, record)| (x, y(record, seconds))).collect();
            let colour = Some(colour + usize::from(colour >= ROOF_COLOUR));
            curves.push(Curve {
                label: format!("{name}, {by}"),
                points,
                dotted: true,
                band: band.collect(),
                colour,
                dash,
            });
        }
    }
    curves.retain(|curve| !curve.points.is_empty());
    curves
}

fn settings(records: &[&Value]) -> String {
    let forms = joined(distinct(records.iter().map(|record| plain(&record["form"]))), ", ");
    let forms = (!forms.is_empty()).then(|| format!("the peer's fastest forms were {forms}"));
    joined(distinct(records.iter().map(|record| describe_setting(record))).into_iter().chain(forms), "; ") + "."
}
