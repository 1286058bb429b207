use std::collections::{HashMap, HashSet};

use super::*;
use crate::data::{SplitName, Vocabulary};

/// The lines of a split, each with its `</s>`.
fn lines(dataset: &Dataset, name: SplitName) -> Vec<&[u32]> {
    let split = dataset.split(name).unwrap();
    split.ids(0..split.tokens()).unwrap().split_inclusive(|&id| id == Vocabulary::EOS).collect()
}

fn perplexity(lines: &[&[u32]], probability: impl Fn(&[u32], u32) -> f64) -> f64 {
    let tokens = || lines.iter().flat_map(|line| (0..line.len()).map(|at| (&line[..at], line[at])));
    (-tokens().map(|(before, id)| probability(before, id).ln()).sum::<f64>() / tokens().count() as f64).exp()
}

/// The words that may follow `before`, each listed in proportion to its probability. It reads the sentence from the
/// left as a model must, and looks at no more than 12 words.
fn continuations(before: &[&str]) -> Vec<&'static str> {
    let before = &before[before.len().saturating_sub(12)..];
    let Some(last) = before.last() else { return TIMES.concat() };
    let saw = |words: &[&str]| before.iter().any(|word| words.contains(word));
    let tense = || (0..2).find(|&tense| saw(&TIMES[tense]) || saw(&AUXILIARIES[tense])).unwrap();
    let number = || (0..2).find(|&n| saw(&DETERMINERS[n]) || saw(&AUXILIARIES.map(|forms| forms[n]))).unwrap();
    let trade = || TRADES.iter().find(|trade| saw(&trade.worker) || saw(&trade.verbs)).unwrap();
    match *last {
        "the" => [PLACE_ADJECTIVES.repeat(PLACES.len()), PLACES.repeat(PLACE_ADJECTIVES.len())].concat(),
        "his" | "her" | "their" => OBJECT_ADJECTIVES.into(),
        "with" => vec!["a"],
        "a" => trade().tools.into(),
        "," => vec![NEGATIONS[tense()][number()]],
        "wasn't" | "isn't" => vec![if saw(&["his"]) { "he" } else { "she" }],
        "weren't" | "aren't" => vec!["they"],
        "he" | "she" | "they" => vec!["?"],
        "." | "?" => vec!["</s>"],
        _ if TIMES.as_flattened().contains(last) => DETERMINERS.concat(),
        _ if DETERMINERS.as_flattened().contains(last) => TRADES.map(|trade| trade.worker[number()]).into(),
        _ if PREPOSITIONS.contains(last) => vec!["the"],
        _ if PLACE_ADJECTIVES.contains(last) => PLACES.into(),
        _ if PLACES.contains(last) => vec![AUXILIARIES[tense()][number()]],
        _ if AUXILIARIES.as_flattened().contains(last) => ADVERBS.into(),
        _ if ADVERBS.contains(last) => trade().verbs.into(),
        _ if OBJECT_ADJECTIVES.contains(last) => trade().objects.into(),
        _ if trade().worker.contains(last) => PREPOSITIONS.into(),
        _ if trade().verbs.contains(last) => [&["his", "her"][..], &["their"]][number()].into(),
        _ if trade().objects.contains(last) => vec!["with"],
        _ => vec![".", ","],
    }
}

#[test]
fn the_best_perplexity_is_that_of_a_parser_that_sees_twelve_words() {
    let dataset = Dataset::built_in().unwrap();
    let word = |id| dataset.vocabulary().word(id).unwrap();
    let parsed = perplexity(&lines(&dataset, SplitName::Valid), |before, id| {
        let next = continuations(&before.iter().map(|&id| word(id)).collect::<Vec<_>>());
        next.iter().filter(|&&next| next == word(id)).count() as f64 / next.len() as f64
    });
    let best = dataset.best_perplexity().unwrap();
    assert!((parsed / best - 1.0).abs() < 1e-9, "{parsed} against {best}");
    assert!((best - 2.972).abs() < 5e-4, "{best}");
    assert_eq!((dataset.vocabulary().len(), dataset.train().tokens()), (206, 304_210));
}

/// Otherwise a model could beat the "best" perplexity by learning the bias.
#[test]
fn words_are_drawn_with_the_probabilities_claimed() {
    let text = Author::write(1, 4000).text;
    let mut tally = HashMap::<&str, [f64; 2]>::new();
    for line in text.lines() {
        let words: Vec<&str> = line.split(' ').collect();
        for (at, word) in words.iter().enumerate() {
            let next = continuations(&words[..at]);
            for word in next.iter() {
                tally.entry(word).or_default()[0] += 1.0 / next.len() as f64;
            }
            tally.entry(word).or_default()[1] += 1.0;
        }
    }
    for (word, [expected, seen]) in tally {
        assert!((seen - expected).abs() < 4.0 * expected.sqrt(), "{word}: {seen} against {expected}");
    }
}

/// Interpolated Kneser-Ney counts: by context, how often (for trigrams) or after how many words each word follows.
fn kneser_ney_counts(lines: &[&[u32]]) -> HashMap<Vec<u32>, HashMap<u32, f64>> {
    let mut counts = HashMap::<Vec<u32>, HashMap<u32, f64>>::new();
    let mut seen = HashSet::new();
    for line in lines {
        for trigram in [&[0, 0], *line].concat().windows(3) {
            for gram in [trigram, &trigram[1..], &trigram[2..]] {
                let (&id, context) = gram.split_last().unwrap();
                *counts.entry(context.to_vec()).or_default().entry(id).or_default() += 1.0;
                if !seen.insert(gram.to_vec()) {
                    break;
                }
            }
        }
    }
    counts
}

#[test]
fn a_tuned_trigram_model_does_at_least_one_and_a_half_times_worse() {
    let dataset = Dataset::built_in().unwrap();
    let size = dataset.vocabulary().len();
    let counts = kneser_ney_counts(&lines(&dataset, SplitName::Train));
    // Absolute discounting and a Dirichlet prior together, so that either may win the tuning.
    let probability = |before: &[u32], id: u32, discount: f64, prior: f64| {
        let history = [&[0, 0], before].concat();
        (0..3).filter_map(|order| counts.get(&history[history.len() - order..])).fold(
            1.0 / size as f64,
            |lower, next| {
                let own = next.get(&id).map_or(0.0, |count| count - discount);
                (own + (discount * next.len() as f64 + prior) * lower) / (next.values().sum::<f64>() + prior)
            },
        )
    };
    let valid = lines(&dataset, SplitName::Valid);
    let total: f64 = (0..size as u32).map(|id| probability(&valid[0][..6], id, 0.5, 4.0)).sum();
    assert!((total - 1.0).abs() < 1e-9);

    let settings = [0.01, 0.3, 0.9].into_iter().flat_map(|discount| [0.0, 1.0, 8.0].map(|prior| (discount, prior)));
    let scores =
        settings.map(|(discount, prior)| perplexity(&valid, |before, id| probability(before, id, discount, prior)));
    let ratio = scores.fold(f64::INFINITY, f64::min) / dataset.best_perplexity().unwrap();
    assert!(ratio >= 1.5, "{ratio}");
}
