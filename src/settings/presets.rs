//! Named shapes with their recipes: the paper's Table 1, its LSTM baselines, and this project's own.

use super::{Recipe, Schedule};
use crate::backend::Optimizer;
use crate::data::Mode;
use crate::error::{Error, Result};
use crate::model::{Config, Layers};
use crate::tape::Gate;

/// A named shape, and the recipe that goes with it.
#[derive(Debug)]
pub struct Preset {
    /// Its name, in lower case.
    pub name: &'static str,
    pub(crate) benchmark: Benchmark,
    embed: usize,
    body: Body,
    softmax: Softmax,
    recipe: fn() -> Recipe,
}

/// The corpus that a preset is sized for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Benchmark {
    pub name: &'static str,
    pub vocab_size: usize,
}

#[derive(Debug)]
enum Body {
    Gcnn(&'static str),
    /// Blocks that remember, whose model has no weight normalisation.
    Remembering(&'static str),
    Lstm(&'static [usize]),
}

#[derive(Debug)]
enum Softmax {
    Full,
    Tied(&'static [usize]),
    Adaptive(&'static [usize]),
}

const BUILT_IN: Benchmark = Benchmark { name: "the built-in corpus", vocab_size: 256 };
const PENN_TREEBANK: Benchmark = Benchmark { name: "Penn Treebank", vocab_size: 10_000 };
const WIKITEXT_103: Benchmark = Benchmark { name: "WikiText-103", vocab_size: 267_735 };
const BILLION_WORD: Benchmark = Benchmark { name: "Billion Word", vocab_size: 793_471 };

const PRESETS: &[Preset] = &[
    Preset {
        name: "tiny",
        benchmark: BUILT_IN,
        embed: 32,
        body: Body::Gcnn("[(64,4)]*4"),
        softmax: Softmax::Full,
        recipe: || Recipe {
            mode: Mode::Sentence,
            batch_tokens: 512,
            epochs: Some(1),
            schedule: Schedule::Cosine,
            momentum: 0.9,
            clip: 0.25,
            weight_decay: 0.0,
            dropout: 0.0,
            valid_every: Some(150),
            ..Recipe::default()
        },
    },
    Preset {
        name: "small",
        benchmark: PENN_TREEBANK,
        embed: 128,
        body: Body::Gcnn("[(256,4)]*4"),
        softmax: Softmax::Adaptive(&[2000]),
        recipe: Recipe::default,
    },
    Preset {
        name: "ptb",
        benchmark: PENN_TREEBANK,
        embed: 192,
        body: Body::Gcnn("[(192,4)]*4"),
        softmax: Softmax::Tied(&[]),
        recipe: || Recipe {
            mode: Mode::Sentence,
            batch_tokens: 1024,
            epochs: Some(14),
            lr: 1.5,
            schedule: Schedule::Cosine,
            momentum: 0.98,
            // A million tokens are soon learnt by heart, hence thirty times the usual decay.
            weight_decay: 1.5e-4,
            ..Recipe::default()
        },
    },
    Preset {
        name: "ptb-fast",
        benchmark: PENN_TREEBANK,
        embed: 160,
        body: Body::Remembering("[R(160,2,80)]*7"),
        softmax: Softmax::Tied(&[1000, 3000]),
        recipe: || Recipe { weight_decay: 0.15, dropout: 0.05, ..by_muon() },
    },
    Preset {
        name: "ptb-best",
        benchmark: PENN_TREEBANK,
        embed: 224,
        body: Body::Remembering("[R(224,2,112)]*8"),
        softmax: Softmax::Tied(&[1000, 3000]),
        recipe: || Recipe { epochs: Some(18), lr: 0.008, hold: 0.2, weight_decay: 0.2, dropout: 0.2, ..by_muon() },
    },
    Preset {
        name: "wikitext-103",
        benchmark: WIKITEXT_103,
        embed: 512,
        body: Body::Remembering("[R(1024,2,512)]*20"),
        softmax: Softmax::Adaptive(&[10_000, 20_000, 200_000]),
        recipe: || Recipe { mode: Mode::Stream, window: 1024, epochs: Some(10), ..by_muon_at_scale() },
    },
    Preset {
        name: "billion-word",
        benchmark: BILLION_WORD,
        embed: 256,
        body: Body::Remembering("[R(1536,2,768)]*20"),
        softmax: Softmax::Adaptive(&[10_000, 40_000, 200_000]),
        recipe: || Recipe { epochs: Some(2), valid_every: Some(5000), dropout: 0.0, ..by_muon_at_scale() },
    },
    Preset {
        name: "gcnn-8",
        benchmark: WIKITEXT_103,
        embed: 280,
        body: Body::Gcnn("[(900,4)]*8"),
        softmax: Softmax::Adaptive(&[2000, 10_000, 50_000]),
        recipe: for_wikitext,
    },
    Preset {
        name: "gcnn-14",
        benchmark: WIKITEXT_103,
        embed: 280,
        body: Body::Gcnn("[(850,6)]*3+[(850,1)]+[(850,5)]*4+[(850,1)]+[(850,4)]*3+[(1024,4)]+[(2048,4)]"),
        softmax: Softmax::Adaptive(&[10_000, 20_000, 200_000]),
        recipe: for_wikitext,
    },
    Preset {
        name: "gcnn-9",
        benchmark: BILLION_WORD,
        embed: 128,
        body: Body::Gcnn("[(807,4)]+[(807,4,0),(807,4,2)]*4"),
        softmax: Softmax::Adaptive(&[4000, 40_000, 200_000]),
        recipe: for_billion_word,
    },
    Preset {
        name: "gcnn-8b",
        benchmark: BILLION_WORD,
        embed: 128,
        body: Body::Gcnn(
            "[(512,1)]+[(128,1,0),(128,5,0),(512,1,3)]*3+[(256,1,0),(256,5,0),(512,1,3)]*3\
             +[(1024,1,0),(1024,1,0),(2048,1,3)]",
        ),
        softmax: Softmax::Adaptive(&[4000, 40_000, 200_000]),
        recipe: for_billion_word,
    },
    Preset {
        name: "gcnn-13",
        benchmark: BILLION_WORD,
        embed: 128,
        body: Body::Gcnn("[(1268,4)]+[(1268,4,0),(1268,4,2)]*12"),
        softmax: Softmax::Adaptive(&[10_000, 40_000, 200_000]),
        recipe: for_billion_word,
    },
    Preset {
        name: "gcnn-14b",
        benchmark: BILLION_WORD,
        embed: 128,
        body: Body::Gcnn(
            "[(512,5)]+[(128,1,0),(128,5,0),(512,1,3)]*3+[(512,1,0),(512,5,0),(1024,1,3)]*3\
             +[(1024,1,0),(1024,5,0),(2048,1,3)]*6+[(1024,1,0),(1024,5,0),(4096,1,3)]",
        ),
        softmax: Softmax::Adaptive(&[10_000, 40_000, 200_000]),
        recipe: for_billion_word,
    },
    Preset {
        name: "lstm-small",
        benchmark: PENN_TREEBANK,
        embed: 128,
        body: Body::Lstm(&[384, 384]),
        softmax: Softmax::Adaptive(&[2000]),
        recipe: || for_lstm(Recipe { batch_tokens: 1024, ..Recipe::default() }),
    },
    Preset {
        name: "lstm-1024",
        benchmark: WIKITEXT_103,
        embed: 280,
        body: Body::Lstm(&[1024]),
        softmax: Softmax::Adaptive(&[2000, 10_000, 50_000]),
        recipe: || for_lstm(for_wikitext()),
    },
    Preset {
        name: "lstm-2048",
        benchmark: BILLION_WORD,
        embed: 256,
        body: Body::Lstm(&[2048]),
        softmax: Softmax::Adaptive(&[4000, 40_000, 200_000]),
        recipe: || for_lstm(Recipe { batch_tokens: 2560, dropout: 0.01, ..for_billion_word() }),
    },
];

/// The paper gives the optimiser. The rest is from fairseq's WikiText-103 recipe, at 1,024 tokens a GPU.
fn for_wikitext() -> Recipe {
    Recipe { window: 1024, batch_tokens: 4096, epochs: Some(35), log_every: 100, ..Recipe::default() }
}

/// An epoch of Billion Word is 200,000 steps, too long to wait for a plateau.
fn for_billion_word() -> Recipe {
    Recipe { mode: Mode::Sentence, epochs: Some(5), valid_every: Some(50_000), dropout: 0.1, ..for_wikitext() }
}

/// An LSTM learns far more slowly at the paper's rate and momentum.
fn for_lstm(recipe: Recipe) -> Recipe {
    Recipe { window: 32, lr: 4.0, momentum: 0.9, clip: 0.25, ..recipe }
}

fn by_muon() -> Recipe {
    Recipe {
        mode: Mode::Sentence,
        lr: 0.01,
        table_lr_scale: 1.5,
        schedule: Schedule::Linear,
        hold: 0.3,
        dropout: 0.1,
        ..Recipe::default().with_optimizer(Optimizer::Muon)
    }
}

/// Muon's own products take a small share of a step only beside a large batch.
fn by_muon_at_scale() -> Recipe {
    Recipe { batch_tokens: 32_768, lr: 0.002, warmup: 200, log_every: 100, ..by_muon() }
}

impl PartialEq for Preset {
    fn eq(&self, other: &Preset) -> bool {
        self.name == other.name
    }
}

impl Config {
    /// The shape of one of [`Preset::all`], such as the paper's `gcnn-14`, or `small`, which trains on a CPU.
    pub fn preset(name: &str) -> Result<Config> {
        Ok(Preset::named(name)?.config())
    }
}

impl Recipe {
    /// The recipe of one of [`Preset::all`].
    pub fn for_preset(name: &str) -> Result<Recipe> {
        Ok(Preset::named(name)?.recipe())
    }
}

impl Preset {
    /// Every preset.
    pub fn all() -> &'static [Preset] {
        PRESETS
    }

    /// Finds a preset. It ignores case, since the paper writes `GCNN-8B`.
    pub fn named(name: &str) -> Result<&'static Preset> {
        let found = PRESETS.iter().find(|preset| preset.name.eq_ignore_ascii_case(name));
        found.ok_or_else(|| Error::Invalid(format!("{name:?} is not a preset: use one of {}", Preset::names())))
    }

    /// All names, for a message.
    pub fn names() -> String {
        PRESETS.iter().map(|preset| preset.name).collect::<Vec<_>>().join(", ")
    }

    /// The name of the corpus that it is sized for.
    pub fn corpus(&self) -> &'static str {
        self.benchmark.name
    }

    /// The size of that corpus's vocabulary.
    pub fn vocab_size(&self) -> usize {
        self.benchmark.vocab_size
    }

    /// Its recipe.
    pub fn recipe(&self) -> Recipe {
        (self.recipe)()
    }

    /// Its shape.
    pub fn config(&self) -> Config {
        let layers = match self.body {
            Body::Gcnn(notation) | Body::Remembering(notation) => {
                notation.parse().expect("a preset's layers are well formed")
            }
            Body::Lstm(widths) => Layers::Lstm(widths.to_vec()),
        };
        let (cutoffs, tied) = match self.softmax {
            Softmax::Full => (Vec::new(), false),
            Softmax::Tied(cutoffs) => (cutoffs.to_vec(), true),
            Softmax::Adaptive(cutoffs) => (cutoffs.to_vec(), false),
        };
        let weight_norm = !matches!(self.body, Body::Remembering(_));
        Config { embed: self.embed, layers, cutoffs, gate: Gate::Glu, weight_norm, tied }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tape::program::{Core, FusedOp, Goal, Program};

    #[test]
    fn the_papers_models_have_its_layers_context_and_softmax() {
        for (name, layers, context, tenths_of_millions) in [
            ("gcnn-13", 25, 76, 466),
            ("gcnn-14b", 40, 57, 1561),
            ("gcnn-9", 9, 28, 258),
            ("gcnn-8b", 22, 25, 675),
            ("gcnn-8", 8, 25, 92),
            ("gcnn-14", 14, 47, 522),
        ] {
            let preset = Preset::named(name).unwrap();
            let network = preset.config().network(preset.benchmark.vocab_size).unwrap();
            let parameters = network.parameters();
            let named = |part: &'static str| parameters.iter().filter(move |(name, _)| name.contains(part));
            let softmax: usize = named("softmax").map(|(_, shape)| shape.iter().product::<usize>()).sum();
            let found = (named("convolutions").count() / 3, network.context(), (softmax + 50_000) / 100_000);
            assert_eq!(found, (layers, Some(context), tenths_of_millions), "{name}");
        }
    }

    #[test]
    fn every_preset_fits_any_vocabulary_and_survives_json() {
        for preset in PRESETS {
            preset.recipe().check().unwrap();
            for vocab_size in [5, 2000, 2001, 10_000, 40_001, preset.benchmark.vocab_size] {
                let mut config = preset.config();
                let fitting = config.cutoffs.iter().filter(|&&cutoff| cutoff < vocab_size).count();
                config.fit_cutoffs(vocab_size);
                config.network(vocab_size).unwrap();
                assert_eq!(config.cutoffs.len(), fitting);
                assert_eq!(serde_json::from_str::<Config>(&serde_json::to_string(&config).unwrap()).unwrap(), config);
            }
        }
    }

    #[test]
    fn a_projected_block_is_two_products_and_nothing_else() {
        let config = Config { layers: "[P(64,4,48)]*3".parse().unwrap(), ..Config::preset("tiny").unwrap() };
        let program = Program::new(&config.network(100).unwrap(), Goal::Learn { dropout: true });
        // Beside the blocks there are the embedding and two maps. Each has a backward pass, and the softmax has none.
        assert_eq!(program.fused_ops.len(), 2 * (2 * 3 + 2 + 1) + 1);
    }

    #[test]
    fn a_projection_runs_before_its_bottleneck() {
        let network = Config::preset("gcnn-8b").unwrap().network(300_000).unwrap();
        let program = Program::new(&network, Goal::Score);
        let names =
            program.fused_ops.iter().rev().filter_map(FusedOp::forward).filter_map(|forward| match forward.core {
                Core::Conv { weights, .. } => network.weights[weights].name.strip_prefix("decoder."),
                _ => None,
            });
        let last: Vec<&str> = names.take(4).collect();
        assert_eq!(last, ["convolutions.21", "convolutions.20", "convolutions.19", "projections.21"]);
    }
}
