//! Incremental states, against the scores of whole sequences.

use gcnn::data::Vocabulary;
use gcnn::{Config, Gate, Layers, Model, State};

use super::Case;
use super::support::compare::{assert_logprobs, assert_relative};
use super::support::{GATES, Platform, Random, Sequence, Setup, batch, bits, fixtures_folder, widen, write_parameters};

/// A state, and all that it has read.
#[derive(Clone)]
struct Hypothesis {
    state: State,
    words: Vec<u32>,
}

type Check = fn(&mut Model, &Setup);

pub(super) fn cases() -> Vec<Case> {
    let gcnn = |layers: &str| layers.parse::<Layers>().unwrap();
    let case = |name: &str, check: Check, layers: Layers, gate, cutoffs: &[usize]| {
        let mut config = Config::preset("tiny").unwrap();
        config.embed = 14;
        config.layers = layers;
        config.gate = gate;
        config.cutoffs = cutoffs.to_vec();
        config.tied = name.ends_with("tied");
        Case::new(name, move |platform: &Platform| {
            for setup in platform.usual().iter().chain(&platform.for_scoring) {
                check(&mut model(&config, setup), setup);
            }
        })
    };
    let gates = GATES.map(|gate| {
        let layers = if gate == Gate::Bilinear { "[(20,4)]" } else { "[(20,4),(35,2)]" };
        case(&format!("beam_{gate:?}").to_lowercase(), beam, gcnn(layers), gate, &[40])
    });
    let bottleneck = gcnn("[(20,1),(128,1,0),(128,5,0),(36,1,3)]");
    let others = [
        case("beam_bottleneck", beam, bottleneck, Gate::Glu, &[]),
        case("beam_sixteen_taps", beam, gcnn("[(20,16)]"), Gate::Glu, &[40]),
        case("beam_projected", beam, gcnn("[P(20,3,35),(20,2),P(33,4)]"), Gate::Glu, &[40]),
        case("beam_remembering_tied", beam, gcnn("[R(20,3,70),R(20,1)]"), Gate::Glu, &[40]),
        case("wide_beam_remembering", wide_beam, gcnn("[R(20,2)]"), Gate::Tanh, &[40]),
        case("pieces_remembering", pieces, gcnn("[R(20,2)]*2"), Gate::Glu, &[40]),
        case("distribution_lstm_tied", distribution, Layers::Lstm(vec![19]), Gate::Glu, &[5, 30]),
        case("beam_lstm", beam, Layers::Lstm(vec![19, 34]), Gate::Glu, &[40]),
        case("wide_beam", wide_beam, gcnn("[(20,3)]*2"), Gate::Glu, &[40]),
        case("wide_beam_lstm", wide_beam, Layers::Lstm(vec![19]), Gate::Glu, &[40]),
        case("distribution_adaptive", distribution, gcnn("[(70,2)]"), Gate::Glu, &[5, 30, 100]),
        case("distribution_full", distribution, gcnn("[(20,2)]"), Gate::Glu, &[]),
    ];
    gates.into_iter().chain(others).collect()
}

fn model(config: &Config, setup: &Setup) -> Model {
    let vocabulary = Vocabulary::open(fixtures_folder().join("lstm/dict.txt"), None).unwrap();
    let options = setup.with(|options| options.fuse_blocks = Some(true)).0;
    let mut model = Model::new(config.clone(), vocabulary, &options).unwrap();
    let parameters = Random::new(1).parameters(model.engine().network());
    write_parameters(model.engine(), &parameters);
    model
}

/// Scores that states gave, to be compared with those of whole sequences.
#[derive(Default)]
struct Record {
    sequences: Vec<Sequence>,
    logprobs: Vec<f32>,
}

impl Record {
    /// Grows `count` hypotheses from random parents, so that some fork, some end and all change places.
    fn grow(&mut self, model: &Model, parents: &[Hypothesis], count: usize, random: &mut Random) -> Vec<Hypothesis> {
        let words = random.tokens(count, 0..model.vocabulary().len());
        let branches: Vec<_> = words.into_iter().map(|word| (&parents[random.pick(0..parents.len())], word)).collect();
        let pairs = || branches.iter().map(|&(parent, word)| (&parent.state, word));
        self.logprobs.extend(model.score_next(pairs()).unwrap());
        let scored =
            branches.iter().map(|&(parent, word)| Sequence { inputs: parent.words.clone(), targets: vec![word] });
        self.sequences.extend(scored);
        let states = model.advance(pairs()).unwrap().into_iter();
        states.zip(branches).map(|(state, (parent, word))| Hypothesis { state, words: parent.and(&[word]) }).collect()
    }

    /// It comes last, since using a model's engine ends the life of its states.
    fn check(self, model: &mut Model, setup: &Setup) {
        let whole = model.engine().score(&batch(&self.sequences)).unwrap();
        assert_logprobs(&setup.to_string(), &widen(&self.logprobs), &widen(&whole), setup.tolerance().logprob);
    }
}

impl Hypothesis {
    fn start(model: &Model) -> Hypothesis {
        Hypothesis { state: model.start().unwrap(), words: vec![Vocabulary::EOS] }
    }

    fn read(&self, model: &Model, words: &[u32]) -> Hypothesis {
        Hypothesis { state: model.read(&self.state, words).unwrap(), words: self.and(words) }
    }

    fn and(&self, words: &[u32]) -> Vec<u32> {
        [&self.words, words].concat()
    }
}

/// Hypotheses of different lengths and ages share each batch: old states stay in the pool, and must stay valid.
fn beam(model: &mut Model, setup: &Setup) {
    let mut record = Record::default();
    let mut random = Random::new(8);
    let start = Hypothesis::start(model);
    let prompted = start.read(model, &random.tokens(17, 0..100));
    let mut pool = vec![start.clone(), prompted.clone()];
    for count in [4, 1, 5, 3, 6] {
        pool = record.grow(model, &pool, count, &mut random);
    }
    pool = vec![pool[0].read(model, &[7, 8]), pool[1].clone(), prompted.read(model, &[9, 10]), prompted, start];
    for count in [9, 4] {
        pool = record.grow(model, &pool, count, &mut random);
    }
    record.check(model, setup);
}

/// More states than a tile has rows.
fn wide_beam(model: &mut Model, setup: &Setup) {
    let mut record = Record::default();
    let mut random = Random::new(9);
    let mut pool = vec![Hypothesis::start(model)];
    for count in [33, 140, 20] {
        pool = record.grow(model, &pool, count, &mut random);
    }
    record.check(model, setup);
}

/// A long sequence is read in pieces that end on both sides of a scan's chunk.
fn pieces(model: &mut Model, setup: &Setup) {
    let mut record = Record::default();
    let mut random = Random::new(10);
    let mut hypothesis = Hypothesis::start(model);
    for length in [62, 63, 64, 1, 200] {
        hypothesis = hypothesis.read(model, &random.tokens(length, 0..100));
        hypothesis = record.grow(model, &[hypothesis], 2, &mut random).remove(0);
    }
    record.check(model, setup);
}

fn distribution(model: &mut Model, setup: &Setup) {
    let size = model.vocabulary().len();
    let mut record = Record::default();
    let start = Hypothesis::start(model);
    for Hypothesis { state, words } in [start.read(model, &[50, 6]), start] {
        let logprobs = model.distribution(&state).unwrap();
        let total = widen(&logprobs).into_iter().map(f64::exp).sum();
        assert_relative(&format!("{setup}: the total probability"), total, 1.0, 1e-4);

        let mut ranked: Vec<(u32, f32)> = (0..).zip(logprobs.iter().copied()).collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        for k in [1, 12, size + 1] {
            assert_eq!(model.top_k([&state], k).unwrap(), [&ranked[..k.min(size)]], "{setup}: the top {k}");
        }
        let chosen = model.score_next((0..size as u32).map(|word| (&state, word))).unwrap();
        assert_eq!(bits(&chosen), bits(&logprobs), "{setup}: every word as a candidate");

        record.sequences.extend((0..size as u32).map(|word| Sequence { inputs: words.clone(), targets: vec![word] }));
        record.logprobs.extend(logprobs);
    }
    record.check(model, setup);
}
