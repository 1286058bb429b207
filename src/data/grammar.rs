//! The built-in corpus: sentences from a small grammar whose words agree at a distance.
//!
//! > yesterday these bakers behind the old mill were slowly kneading their best loaf with a spoon , weren't they ?
//!
//! The first word fixes the tense. The subject fixes the number, and through its trade the verb, the object and the
//! tool. At least two words that tell nothing of them stand before each of these, which is what defeats a trigram
//! model. Every choice shows in the sentence, so it has one derivation, and its probability is that of its choices.

use super::dataset::Dataset;
use crate::error::Result;
use crate::random::Rng;

const TRAIN_SENTENCES: usize = 16_000;
const VALID_SENTENCES: usize = 1_000;

struct Trade {
    /// The worker's name, in the singular and the plural.
    worker: [&'static str; 2],
    verbs: [&'static str; 3],
    objects: [&'static str; 3],
    tools: [&'static str; 2],
}

const fn trade(
    worker: [&'static str; 2],
    verbs: [&'static str; 3],
    objects: [&'static str; 3],
    tools: [&'static str; 2],
) -> Trade {
    Trade { worker, verbs, objects, tools }
}

#[rustfmt::skip]
const TRADES: [Trade; 12] = [
    trade(["baker", "bakers"], ["kneading", "glazing", "slicing"], ["loaf", "pastry", "cake"], ["spoon", "spatula"]),
    trade(["farmer", "farmers"], ["tilling", "sowing", "clearing"], ["field", "acre", "plot"], ["plough", "tractor"]),
    trade(["tailor", "tailors"], ["sewing", "hemming", "lining"], ["coat", "shirt", "dress"], ["needle", "thimble"]),
    trade(["sailor", "sailors"], ["mooring", "rigging", "towing"], ["boat", "ship", "raft"], ["rope", "winch"]),
    trade(["painter", "painters"], ["tinting", "shading", "priming"], ["canvas", "mural", "sketch"], ["brush", "rag"]),
    trade(["poet", "poets"], ["writing", "revising", "copying"], ["sonnet", "ballad", "verse"], ["pen", "quill"]),
    trade(["smith", "smiths"], ["forging", "bending", "shaping"], ["blade", "chain", "hinge"], ["hammer", "vice"]),
    trade(["joiner", "joiners"], ["planing", "carving", "fitting"], ["table", "chair", "shelf"], ["chisel", "rasp"]),
    trade(["cook", "cooks"], ["stirring", "tasting", "serving"], ["soup", "stew", "sauce"], ["ladle", "fork"]),
    trade(["mason", "masons"], ["building", "mending", "facing"], ["wall", "arch", "chimney"], ["trowel", "mallet"]),
    trade(["miner", "miners"], ["digging", "widening", "opening"], ["tunnel", "shaft", "pit"], ["pick", "shovel"]),
    trade(["chemist", "chemists"], ["mixing", "testing", "dosing"], ["acid", "tonic", "dye"], ["pipette", "beaker"]),
];

// The outer index of these is the tense (past, present) or the number (singular, plural).
const TIMES: [[&str; 3]; 2] = [["yesterday", "earlier", "once"], ["today", "now", "tonight"]];
const DETERMINERS: [[&str; 3]; 2] = [["this", "that", "one"], ["these", "those", "two"]];
const AUXILIARIES: [[&str; 2]; 2] = [["was", "were"], ["is", "are"]];
const NEGATIONS: [[&str; 2]; 2] = [["wasn't", "weren't"], ["isn't", "aren't"]];
const PRONOUNS: [&[[&str; 2]]; 2] = [&[["his", "he"], ["her", "she"]], &[["their", "they"]]];

const PREPOSITIONS: [&str; 6] = ["near", "behind", "beside", "beyond", "below", "opposite"];
const PLACE_ADJECTIVES: [&str; 8] = ["old", "quiet", "distant", "northern", "southern", "ruined", "famous", "misty"];
/// Half are plural, so the noun next to the auxiliary is no guide to its number.
const PLACES: [&str; 20] = [
    "mill", "river", "bridge", "castle", "market", "harbour", "church", "village", "forest", "station", "hills",
    "towers", "gates", "cliffs", "woods", "lakes", "barns", "docks", "gardens", "cottages",
];
const ADVERBS: [&str; 8] = ["slowly", "quickly", "carefully", "proudly", "calmly", "busily", "gladly", "patiently"];
const OBJECT_ADJECTIVES: [&str; 8] = ["new", "first", "second", "last", "best", "latest", "favourite", "own"];

/// Writes sentences, and keeps the log-probability of all that it has written.
struct Author {
    rng: Rng,
    text: String,
    log_probability: f64,
}

impl Author {
    fn write(seed: u64, sentences: usize) -> Author {
        let mut author = Author { rng: Rng::new(seed), text: String::new(), log_probability: 0.0 };
        for _ in 0..sentences {
            author.sentence();
        }
        author
    }

    fn sentence(&mut self) {
        let tense = self.choose(2);
        let number = self.choose(2);
        let trade = &TRADES[self.choose(TRADES.len())];
        let [possessive, pronoun] = PRONOUNS[number][self.choose(PRONOUNS[number].len())];

        self.say_one_of(&TIMES[tense]);
        self.say_one_of(&DETERMINERS[number]);
        self.say(trade.worker[number]);
        self.say_one_of(&PREPOSITIONS);
        self.say("the");
        if self.choose(2) == 0 {
            self.say_one_of(&PLACE_ADJECTIVES);
        }
        self.say_one_of(&PLACES);
        self.say(AUXILIARIES[tense][number]);
        self.say_one_of(&ADVERBS);
        self.say_one_of(&trade.verbs);
        self.say(possessive);
        self.say_one_of(&OBJECT_ADJECTIVES);
        self.say_one_of(&trade.objects);
        self.say("with a");
        self.say_one_of(&trade.tools);
        if self.choose(2) == 0 {
            self.text.extend([", ", NEGATIONS[tense][number], " ", pronoun, " ?\n"]);
        } else {
            self.text.push_str(".\n");
        }
    }

    fn choose(&mut self, options: usize) -> usize {
        self.log_probability -= (options as f64).ln();
        self.rng.below(options as u64) as usize
    }

    fn say(&mut self, words: &str) {
        self.text.extend([words, " "]);
    }

    fn say_one_of(&mut self, words: &[&str]) {
        let choice = self.choose(words.len());
        self.say(words[choice]);
    }

    /// The perplexity per token, with each line's `</s>`.
    fn perplexity(&self) -> f64 {
        let tokens = self.text.split_whitespace().count() + self.text.lines().count();
        (-self.log_probability / tokens as f64).exp()
    }
}

impl Dataset {
    /// About 300,000 tokens of generated sentences, always the same, for which [`Dataset::best_perplexity`] is known.
    pub fn built_in() -> Result<Dataset> {
        let train = Author::write(1, TRAIN_SENTENCES);
        let valid = Author::write(2, VALID_SENTENCES);
        let dataset = Dataset::from_text(&train.text, Some(&valid.text))?;
        Ok(Dataset { best_perplexity: Some(valid.perplexity()), ..dataset })
    }
}

#[cfg(test)]
mod tests;
