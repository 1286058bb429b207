use serde_json::{Value, json};

use crate::scratch::Scratch;

fn bench(arguments: &str) -> Vec<Value> {
    let flags = "--precision f32 --repeats 1 --warmup 0 --threads 1 --json";
    let rows = Scratch::new().run(&format!("bench kernel {arguments} {flags}")).records();
    for row in &rows {
        assert!(row["bench"] == "kernel" && row["ok"] == true && row["error"].as_f64().unwrap() < 1e-3, "{row}");
        let rates = [("tflops", 1e12, "flops_per_second"), ("gbps", 1e9, "bytes_per_second")];
        let shares = rates
            .map(|(rate, unit, peak)| row[rate].as_f64().unwrap_or(0.0) * unit / row["peak"][peak].as_f64().unwrap());
        assert!((row["share_of_peak"].as_f64().unwrap() / shares[0].max(shares[1]) - 1.0).abs() < 1e-9, "{row}");
    }
    rows
}

/// The rate times the time, in units of `scale`.
fn work(row: &Value, rate: &str, scale: f64) -> f64 {
    (row[rate].as_f64().unwrap() * scale * row["seconds"].as_f64().unwrap()).round()
}

#[test]
fn lists_sweep_every_size_and_pass() {
    // From 254 rows on, the reference is pieced together from fewer.
    let rows = bench("conv --rows 1,253,254,700 --inputs 20 --width 9,33 --taps 16 --pass forward,dgrad,wgrad");
    let mut rows = rows.iter();
    for (tokens, width) in [1, 253, 254, 700].into_iter().flat_map(|tokens| [(tokens, 9), (tokens, 33)]) {
        for pass in ["forward", "dgrad", "wgrad"] {
            let row = rows.next().unwrap();
            let found = json!([row["kernel"], row["rows"], row["width"], row["pass"], row["variant"], row["launches"]]);
            assert_eq!(found, json!(["conv", tokens, width, pass, "auto", ["conv"]]));
            assert_eq!(work(row, "tflops", 1e12), f64::from(2 * tokens * 16 * 20 * 2 * width));
        }
    }
    assert!(rows.next().is_none());
}

#[test]
fn every_variant_agrees_for_every_gate() {
    for (gate, parts) in [("glu", 2), ("gtu", 2), ("bilinear", 2), ("relu", 1), ("tanh", 1), ("linear", 1)] {
        let rows = bench(&format!("conv --rows 300 --inputs 40 --width 50 --gate {gate} --pass wgrad --variant all"));
        assert_eq!(rows.last().unwrap()["variant"], "plain");
        assert!(rows.iter().all(|row| row["variant"] == row["kernels"] && row["gate"] == gate), "{rows:?}");
        assert_eq!(work(&rows[0], "tflops", 1e12), f64::from(2 * 300 * 4 * 40 * parts * 50));
    }
}

#[test]
fn the_other_kernels_count_their_own_work() {
    for cluster in ["head", "tail"] {
        let rows =
            bench(&format!("softmax --rows 260 --width 12 --words 500 --cluster {cluster} --pass forward,wgrad"));
        assert_eq!(rows.len(), 2);
        assert!(rows.iter().all(|row| row["launches"] == json!(["softmax"])), "{rows:?}");
        assert_eq!(work(&rows[1], "tflops", 1e12), 2.0 * 260.0 * 12.0 * 500.0);
    }

    let [row] = bench("bottleneck --rows 260 --width 24 --inner 8 --taps 3").try_into().unwrap();
    assert_eq!(row["fused"], false);
    assert_eq!(work(&row, "tflops", 1e12), 2.0 * 260.0 * (24.0 * 16.0 + 24.0 * 16.0 + 8.0 * 48.0));

    // It reads three values of four bytes for each channel, and writes one.
    let [forward, dgrad] = bench("scan --rows 700 --width 24 --pass forward,dgrad").try_into().unwrap();
    assert_eq!(work(&forward, "gbps", 1e9), 700.0 * 24.0 * 16.0);
    assert_eq!((&dgrad["pass"], &dgrad["launches"]), (&json!("dgrad"), &json!(["scan"])));

    let [row] = bench("lstm --rows 3 --steps 5 --width 24").try_into().unwrap();
    assert_eq!(work(&row, "tflops", 1e12), 2.0 * 15.0 * 96.0 * (32.0 + 24.0));
    let [row] = bench("muon --inputs 40 --width 24").try_into().unwrap();
    assert_eq!(work(&row, "tflops", 1e12), 5.0 * 24.0 * 24.0 * (40.0 + 24.0 + 2.0 * 40.0));
    assert_eq!(row["launches"], json!(["update_muon"]));

    let [row] = bench("update --parameters 50000").try_into().unwrap();
    assert_eq!((&row["pass"], work(&row, "gbps", 1e9)), (&Value::Null, 24.0 * 50_000.0));
}

#[test]
fn a_sweep_of_widths_and_precisions_keeps_layers_square_and_draws_a_roofline() {
    let scratch = Scratch::new();
    let sweep = "conv --width 16,48 --tokens 40 --precision f32,bf16 --seconds 0 --threads 1 --out plots --json";
    let rows = scratch.run(&format!("bench kernel {sweep}")).records();
    let found: Vec<Value> = rows.iter().map(|row| json!([row["inputs"], row["width"], row["precision"]])).collect();
    assert_eq!(json!(found), json!([[16, 16, "f32"], [16, 16, "bf16"], [48, 48, "f32"], [48, 48, "bf16"]]));
    assert!(rows.iter().all(|row| row["interval"].is_array()) && rows[1]["leads"][0]["over"] == "auto f32");
    let svg = String::from_utf8(scratch.read("plots/roofline.svg")).unwrap();
    assert!(svg.matches("<circle").count() == 4 && svg.contains("the limit in bf16") && svg.contains("width 16 / 48"));
    assert_eq!(scratch.run("bench kernel conv --width 16 --rows 4 --once --json").record()["repeats"], 1);
}

#[test]
fn bad_sizes_are_refused_before_anything_is_timed() {
    let scratch = Scratch::new();
    for (arguments, cause) in [
        ("conv --rows 8,0", "--rows must be 1 to"),
        ("conv --rows 8 --taps 4,17", "1 to 16 taps, not 17"),
        ("conv --width 0", "not 0"),
        ("conv --inputs 16384 --width 16384 --taps 16", "the limit is"),
        ("conv --variant sm_60", "is not a variant on cpu"),
        ("softmax --cluster tail --words 0", "--words must be"),
        ("softmax --cluster tail --width 5000", "--width must be at most 4096 in a tail"),
        ("softmax --words 18446744073709551615", "--words must be"),
        ("update --parameters 10", "--parameters must be"),
        ("update --pass dgrad", "does not apply"),
        ("scan --taps 3", "--taps does not apply"),
        ("softmax --gate relu", "--gate does not apply"),
        ("presets --width 8", "--width does not apply"),
        ("lstm --rows 99999999999 --steps 99999999999", "--rows must be 1 to"),
    ] {
        assert_eq!(scratch.run(&format!("bench kernel {arguments}")).refused(cause).stdout, "");
    }
    scratch.run("bench kernel conv --repeats 0").misused("--repeats");
}
