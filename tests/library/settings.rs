//! A setting changes what it names, from every base.

use std::collections::BTreeSet;

use gcnn::train::{Job, Recipe, RecipeChanges};
use gcnn::{Error, Gate, Layers, Preset};
use serde_json::{Map, Value, json};

use crate::corpus::{Corpus, run};

/// What a job would train: its shape, its recipe and its way of reading text, as one flat object.
fn planned(job: &Job) -> gcnn::Result<Map<String, Value>> {
    let plan = job.plan(|_| {})?;
    let model = plan.description();
    let text =
        json!({"tokenizer": model.vocabulary.tokenizer().to_string(), "tokens": plan.dataset().train().tokens()});
    let parts = [json!(model.config), json!(plan.recipe()), text];
    Ok(parts.into_iter().flat_map(|part| part.as_object().unwrap().clone()).collect())
}

fn bases(corpus: &Corpus) -> Vec<(&'static str, Job)> {
    let mut earlier = corpus.plain_job("text", "earlier");
    (earlier.recipe.epochs, earlier.recipe.dropout, earlier.text.lowercase) = (Some(2), Some(0.11), true);
    run(&earlier).unwrap();
    let with = |change: &dyn Fn(&mut Job)| {
        let mut job = corpus.plain_job("text", "unused");
        change(&mut job);
        job
    };
    vec![
        ("automatic", with(&|_| {})),
        ("one file", with(&|job| job.data = Some(corpus.path("text/train.txt")))),
        ("built in", with(&|job| job.data = None)),
        ("small", with(&|job| job.shape.preset = Preset::named("small").ok())),
        ("ptb-fast", with(&|job| job.shape.preset = Preset::named("ptb-fast").ok())),
        ("like", with(&|job| (job.like, job.data) = (earlier.out.clone(), None))),
        ("fine-tuned", with(&|job| job.init = earlier.out.clone())),
        ("resumed", corpus.resume("text", "earlier")),
    ]
}

/// Returns a value of the recipe's setting `name` that is not its `present` one.
fn other_value(name: &str, present: &Value, draw: u64) -> Value {
    let other_of = |choices: [&str; 2]| json!(choices.into_iter().find(|choice| present != choice));
    let share = (1 + draw % 90) as f32 / 1024.0;
    match name {
        "mode" => other_of(["stream", "sentence"]),
        "optimizer" => other_of(["adamw", "nesterov"]),
        "schedule" => other_of(["cosine", "constant"]),
        "betas" => json!([share, 0.5]),
        _ if present.is_f64() => json!(share),
        _ => json!(present.as_u64().unwrap_or(0) + 1 + draw % 50),
    }
}

fn change(job: &Job, name: &str, base: &Map<String, Value>, draw: u64) -> Job {
    let mut job = job.clone();
    let width = 16 + draw as usize % 50;
    match name {
        "embed" => job.shape.embed = Some(base[name].as_u64().unwrap() as usize + width),
        "layers" => job.shape.layers = Some(format!("[({width},2)]*2").parse().unwrap()),
        "lstm" => job.shape.layers = Some(Layers::Lstm(vec![width])),
        "cutoffs" => job.shape.cutoffs = Some(vec![5 + draw as usize % 10]),
        "gate" => job.shape.gate = Some([Gate::Gtu, Gate::Relu, Gate::Linear][draw as usize % 3]),
        "weight_norm" => job.shape.weight_norm = Some(base[name] == false),
        "tied" => job.shape.tied = Some(base[name] == false),
        _ => job.recipe = serde_json::from_value(json!({name: other_value(name, &base[name], draw)})).unwrap(),
    }
    job
}

/// The settings that may change with one. An optimiser has rates of its own, and a run has one length.
fn may_follow(name: &str) -> &'static [&'static str] {
    match name {
        "optimizer" => &["lr", "momentum", "clip", "weight_decay", "warmup"],
        "steps" => &["epochs"],
        _ => &[],
    }
}

#[test]
fn each_setting_changes_only_itself_on_each_base() {
    let corpus = Corpus::new();
    let mut draw = 1u64;
    for (base_name, job) in bases(&corpus) {
        let base = planned(&job).unwrap();
        let of_shape = ["embed", "layers", "lstm", "cutoffs", "gate", "weight_norm", "tied"].map(String::from);
        let mut refused = Vec::new();
        for name in of_shape.into_iter().chain(json!(Recipe::default()).as_object().unwrap().keys().cloned()) {
            draw = draw.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let changed = match planned(&change(&job, &name, &base, draw >> 40)) {
                Err(Error::Inapplicable { .. } | Error::CannotResume { .. }) => {
                    refused.push(name);
                    continue;
                }
                changed => changed.unwrap(),
            };
            let differs = |key: &&String| base[*key] != changed[*key] && !may_follow(&name).contains(&key.as_str());
            let found: BTreeSet<&str> = base.keys().filter(differs).map(String::as_str).collect();
            assert_eq!(found, BTreeSet::from([if name == "lstm" { "layers" } else { &name }]), "{base_name}");
        }
        let of_weights = "embed layers lstm cutoffs gate weight_norm tied";
        let expected = match base_name {
            "automatic" | "one file" | "like" => String::new(),
            "built in" => "window hold betas table_lr_scale".to_owned(),
            "small" => "hold betas table_lr_scale".to_owned(),
            "ptb-fast" => "window".to_owned(),
            "fine-tuned" => of_weights.to_owned(),
            _ => format!("{of_weights} mode window batch_tokens optimizer seed"),
        };
        assert_eq!(refused.join(" "), expected, "{base_name}");
    }
}

#[test]
fn a_bases_own_values_change_nothing() {
    let corpus = Corpus::new();
    for (base_name, job) in bases(&corpus) {
        let plan = job.plan(|_| {}).unwrap();
        let (config, base) = (&plan.description().config, planned(&job).unwrap());
        let mut repeated = job.clone();
        repeated.shape.embed = Some(config.embed);
        repeated.shape.layers = Some(config.layers.to_string().parse().unwrap());
        repeated.shape.cutoffs = Some(config.cutoffs.clone());
        (repeated.shape.gate, repeated.shape.tied) = (Some(config.gate), Some(config.tied));
        repeated.shape.parameters = Some(plan.description().network().unwrap().parameter_count());
        assert_eq!(planned(&repeated).unwrap(), base, "{base_name}");
        for (name, value) in plan.settings().unwrap() {
            let Ok(recipe) = serde_json::from_value::<RecipeChanges>(json!({&name: value})) else { continue };
            let mut repeated = job.clone();
            repeated.recipe = recipe;
            assert_eq!(planned(&repeated).unwrap(), base, "{base_name}, {name}");
        }
    }
}

#[test]
fn any_layers_are_scaled_to_a_number_of_parameters() {
    for layers in ["[(64,4)]*3", "[P(96,3,48)]*3", "[(512,1)]+[(128,1,0),(128,5,0),(512,1,3)]", "LSTM[300,100]"] {
        for wanted in [1_500_000, 2_345_678, 40_000_000] {
            let mut shape = gcnn::ShapeChanges::default();
            (shape.layers, shape.parameters) = (Some(layers.parse().unwrap()), Some(wanted));
            let config = shape.resolve(10_000).unwrap();
            let found = config.network(10_000).unwrap().parameter_count();
            assert!(found.abs_diff(wanted) < wanted / 100, "{layers}: {found}");
            assert_eq!((config.embed, &config.cutoffs[..]), (128, &[2000][..]));
            // The embedding alone has 1,280,000.
            shape.parameters = Some(1_000_000);
            assert!(matches!(shape.resolve(10_000), Err(Error::Setting { name: "parameters", .. })));
        }
    }
}
