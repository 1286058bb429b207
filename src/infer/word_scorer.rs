//! Scores for a speech decoder, which asks about one word after one hypothesis at a time.
//!
//! Most hypotheses are pruned before anything is asked about them, so a new one *waits*, and costs nothing until then.
//! Reading the weights for one position takes about as long as computing several. So when one is needed, those that
//! were made at about the same time and are likeliest to be needed next are computed with it.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use foldhash::HashMap;

use super::State;
use crate::data::Vocabulary;
use crate::error::Result;
use crate::model::Model;
use crate::text::{Case, LookAhead, spelling_of_markers, spoken_words};

/// The most hypotheses that are computed together.
const BATCH: usize = 8;
/// The most waiting hypotheses that are remembered as company for the next batch.
const MOST_WAITING: usize = 256;
/// The hypotheses that were computed last keep their scores, up to this many and this many bytes.
const MOST_CACHED: usize = 1024;
const CACHE_BYTES: usize = 64 << 20;
/// The tokens of this many unfinished stretches of a script without spaces stay computed.
const MOST_STRETCHES: usize = 4096;

/// Scores words for a decoder, whether the model's tokens are words, subwords or characters. Its memory is bounded,
/// apart from the [`Prefix`]es that the decoder keeps.
///
/// ```
#[doc = include_str!("example_model.rs.in")]
/// let model = std::sync::Arc::new(model);
/// let mut scorer = gcnn::WordScorer::new(model.clone())?;
/// let (first, prefix) = scorer.word(&scorer.start(), "the")?;
/// let (second, prefix) = scorer.word(&prefix, "zyzzyva")?;
/// let total = first + second + scorer.end(&prefix)?;
/// let whole = model.score(["the zyzzyva"], &Default::default())?[0].logprob();
/// assert!((f64::from(total) - whole).abs() < 0.1);
/// # Ok::<(), gcnn::Error>(())
/// ```
pub struct WordScorer {
    labels_have_one_case: bool,
    model: Arc<Model>,
    look_ahead: LookAhead,
    start: Prefix,
    waiting: VecDeque<Weak<Node>>,
    /// The hypotheses that have scores, oldest first, and the size of those.
    cached: VecDeque<Arc<Node>>,
    cached_bytes: usize,
    stretches: VecDeque<Vec<Arc<Node>>>,
}

/// The words of a hypothesis so far. It never changes, and a clone shares its memory.
#[derive(Clone)]
pub struct Prefix {
    node: Arc<Node>,
    last_letter: Option<char>,
}

struct Node {
    /// The log-probability of its last token, by which it is chosen for a batch.
    promise: f32,
    links: Mutex<Links>,
}

struct Links {
    /// While it waits, this is its parent's state.
    state: State,
    /// The token that `state` has yet to read.
    unread: Option<u32>,
    /// Hypotheses with the same tokens are one node. All unknown words are one token, so that is often.
    children: HashMap<u32, Weak<Node>>,
    /// The log-softmax of the head (`None`) and of each tail that has been asked about.
    clusters: Vec<(Option<usize>, Vec<f32>)>,
}

impl Node {
    fn new(state: State, unread: Option<u32>, promise: f32) -> Arc<Node> {
        let links = Links { state, unread, children: HashMap::default(), clusters: Vec::new() };
        Arc::new(Node { promise, links: Mutex::new(links) })
    }

    fn links(&self) -> MutexGuard<'_, Links> {
        self.links.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn waits(&self) -> bool {
        self.links().unread.is_some()
    }

    fn cached_logprob(&self, cluster: Option<usize>, entry: usize) -> Option<f32> {
        self.links().clusters.iter().find(|(own, _)| *own == cluster).map(|(_, logprobs)| logprobs[entry])
    }
}

impl WordScorer {
    /// A scorer with nothing cached.
    pub fn new(model: Arc<Model>) -> Result<WordScorer> {
        Ok(WordScorer {
            labels_have_one_case: false,
            look_ahead: LookAhead::new(model.vocabulary().clone()),
            start: Prefix { node: Node::new(model.start()?, None, 0.0), last_letter: None },
            model,
            waiting: VecDeque::new(),
            cached: VecDeque::new(),
            cached_bytes: 0,
            stretches: VecDeque::new(),
        })
    }

    /// Tells the scorer what a recogniser writes with: letters, pieces or words. If they have only one case, a word takes
    /// the case that the model knows it in best. Labels that the model cannot spell are refused.
    pub fn set_labels(&mut self, labels: &[impl AsRef<str>]) -> Result<()> {
        let labels = || labels.iter().map(AsRef::as_ref);
        self.model.vocabulary().check_can_spell(labels())?;
        self.labels_have_one_case = Case::of(labels().map(|label| (label, 1))) != Case::Mixed;
        Ok(())
    }

    /// The start of a sentence.
    pub fn start(&self) -> Prefix {
        self.start.clone()
    }

    /// Returns the natural-log probability that `word` follows `prefix`, with its spelling if it is unknown, and the
    /// prefix that has it too. An empty word changes nothing.
    pub fn word(&mut self, prefix: &Prefix, word: &str) -> Result<(f32, Prefix)> {
        self.walk(prefix, word, &mut |_| {})
    }

    /// Whether the model has tokens for all of `word`.
    pub fn knows(&self, word: &str) -> bool {
        let vocabulary = self.model.vocabulary();
        !vocabulary
            .encoded(&vocabulary.as_written(word, self.labels_have_one_case), true)
            .ids
            .contains(&Vocabulary::UNK)
    }

    /// Whether `letters` are of a script without spaces, and the model can score each as it comes.
    pub fn reads_letter_by_letter(&self, letters: &str) -> bool {
        self.model.vocabulary().reads_letter_by_letter(letters)
    }

    /// The words in `text`, of which each letter of a script without spaces is one.
    pub fn count_words(text: &str) -> usize {
        spoken_words(text).count()
    }

    /// The natural-log probability that the sentence ends after `prefix`.
    pub fn end(&mut self, prefix: &Prefix) -> Result<f32> {
        self.model.carried(&prefix.node.links().state)?;
        self.token_logprob(&prefix.node, Vocabulary::EOS)
    }

    /// A guess at the natural-log probability of a word that starts with `letters`, from how frequent such words are and
    /// how an unknown one would be spelled. A decoder charges it until [`WordScorer::word`] takes its place.
    pub fn unfinished(&self, letters: &str) -> f32 {
        self.look_ahead.logprob(&self.model.vocabulary().as_written(letters, self.labels_have_one_case))
    }

    /// The same after `prefix`. In a script without spaces no word ever ends, so there the letters get their real score.
    pub fn unfinished_after(&mut self, prefix: &Prefix, letters: &str) -> Result<f32> {
        if !self.reads_letter_by_letter(letters) {
            return Ok(self.unfinished(letters));
        }
        let mut nodes = Vec::new();
        let (logprob, _) = self.walk(prefix, letters, &mut |node| nodes.push(node.clone()))?;
        self.stretches.truncate(MOST_STRETCHES);
        self.stretches.push_front(nodes);
        Ok(logprob)
    }

    /// Does [`WordScorer::word`], and calls `visit` with the node after each token.
    fn walk(&mut self, prefix: &Prefix, word: &str, visit: &mut dyn FnMut(&Arc<Node>)) -> Result<(f32, Prefix)> {
        let Prefix { mut node, last_letter } = prefix.clone();
        self.model.carried(&node.links().state)?;
        let vocabulary = self.model.vocabulary();
        let written = vocabulary.as_written(word, self.labels_have_one_case);
        let is_spaced =
            !written.is_empty() && last_letter.is_some_and(|last| vocabulary.has_space_between(last, &written));
        let encoded = vocabulary.encoded(&[if is_spaced { " " } else { "" }, &written].concat(), last_letter.is_none());
        let mut logprob = encoded.spelling_logprob() as f32 + spelling_of_markers(&written);
        for id in encoded.ids {
            node = self.child(&node, id)?;
            logprob += node.promise;
            visit(&node);
        }
        Ok((logprob, Prefix { node, last_letter: written.chars().next_back().or(last_letter) }))
    }

    fn token_logprob(&mut self, node: &Arc<Node>, id: u32) -> Result<f32> {
        let network = self.model.network();
        let softmax = &network.softmax;
        let Some(tail) = softmax.tail_of(id) else { return self.entry_logprob(node, None, id as usize) };
        let of_class = self.entry_logprob(node, None, softmax.head_words + tail)?;
        Ok(of_class + self.entry_logprob(node, Some(tail), id as usize - softmax.tails[tail].ids.start)?)
    }

    fn entry_logprob(&mut self, node: &Arc<Node>, cluster: Option<usize>, entry: usize) -> Result<f32> {
        if let Some(logprob) = node.cached_logprob(cluster, entry) {
            return Ok(logprob);
        }
        let mut batch = vec![node.clone()];
        if node.waits() {
            batch.extend(self.company_for(node));
            self.advance(&batch)?;
        }
        let states = batch.iter().map(|node| self.model.carried(&node.links().state).cloned());
        let states = states.collect::<Result<Vec<_>>>()?;
        let logprobs = self.model.lock().cluster_logprobs(&states, cluster)?;
        let entries = logprobs.len() / batch.len();
        for (node, row) in batch.into_iter().zip(logprobs.chunks(entries)) {
            self.cache(node, cluster, row);
        }
        Ok(logprobs[entry])
    }

    /// Takes the most promising of the others that wait.
    fn company_for(&mut self, needed: &Arc<Node>) -> Vec<Arc<Node>> {
        self.waiting.retain(|node| node.upgrade().is_some_and(|node| node.waits()));
        let place = self.waiting.iter().position(|node| node.as_ptr() == Arc::as_ptr(needed));
        let Some(place) = place else { return Vec::new() };
        // A decoder goes through its beam from the best hypothesis down, so those that it made next are asked for next.
        let mut near: Vec<_> = self.waiting.iter().skip(place + 1).take(4 * BATCH).filter_map(Weak::upgrade).collect();
        near.sort_by(|a, b| b.promise.total_cmp(&a.promise));
        near.truncate(BATCH - 1);
        near
    }

    /// Has each of these nodes that waits read its token.
    fn advance(&self, nodes: &[Arc<Node>]) -> Result<()> {
        let step = |node| {
            let links = Node::links(node);
            Some((node, links.state.clone(), links.unread?))
        };
        let steps: Vec<(&Node, State, u32)> = nodes.iter().map(Arc::as_ref).filter_map(step).collect();
        let states = self.model.advance(steps.iter().map(|(_, state, token)| (state, *token)))?;
        for ((node, ..), state) in steps.iter().zip(states) {
            let mut links = node.links();
            links.state = state;
            links.unread = None;
        }
        Ok(())
    }

    fn cache(&mut self, node: Arc<Node>, cluster: Option<usize>, logprobs: &[f32]) {
        let is_new = node.links().clusters.is_empty();
        node.links().clusters.push((cluster, logprobs.to_vec()));
        self.cached_bytes += size_of_val(logprobs);
        if is_new {
            self.cached.push_back(node);
        }
        while self.cached_bytes > CACHE_BYTES || self.cached.len() > MOST_CACHED {
            let Some(oldest) = self.cached.pop_front() else { break };
            let mut links = oldest.links();
            let freed: usize = links.clusters.drain(..).map(|(_, logprobs)| size_of_val(&logprobs[..])).sum();
            self.cached_bytes = self.cached_bytes.saturating_sub(freed);
            links.children.retain(|_, child| child.strong_count() > 0);
        }
    }

    fn child(&mut self, parent: &Arc<Node>, id: u32) -> Result<Arc<Node>> {
        let known = parent.links().children.get(&id).and_then(Weak::upgrade);
        if let Some(child) = known {
            return Ok(child);
        }
        // This has the parent read its own token.
        let logprob = self.token_logprob(parent, id)?;
        let mut links = parent.links();
        let child = Node::new(links.state.clone(), Some(id), logprob);
        links.children.insert(id, Arc::downgrade(&child));
        if self.waiting.len() == MOST_WAITING {
            self.waiting.pop_front();
        }
        self.waiting.push_back(Arc::downgrade(&child));
        Ok(child)
    }
}

impl fmt::Debug for WordScorer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WordScorer").field("model", &self.model).finish_non_exhaustive()
    }
}

impl fmt::Debug for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Prefix").finish_non_exhaustive()
    }
}
