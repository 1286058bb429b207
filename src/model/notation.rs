//! fairseq's notation for a list of layers. fairseq hands it to Python's `eval`; this is the part of Python it uses,
//! with `P` for a projected block and `R` for one that remembers:
//!
//! ```text
//! sum     = product {"+" product}
//! product = atom {"*" atom}
//! atom    = number | "(" sum ")" | "(" items ")" | "[" items "]" | ("P" | "R") "(" items ")"
//! items   = [sum {"," sum} [","]]
//! ```

use super::layer::{Layer, MAX_LAYERS};
use crate::error::{Error, Result};

const MAX_NESTING: usize = 16;
const PROJECTED_FORMS: &str = "a projected block is P(width, taps) or P(width, taps, inner), and R(…) remembers";

enum Value {
    Number(usize),
    Layer(Layer),
    List(Vec<Layer>),
}

struct Parser<'a> {
    text: &'a str,
    rest: &'a str,
}

pub(super) fn parse(text: &str) -> Result<Vec<Layer>> {
    let mut parser = Parser { text, rest: text };
    match parser.sum(0)? {
        Value::List(layers) if parser.rest.trim().is_empty() => Ok(layers),
        Value::List(_) => Err(parser.error("expected + or *")),
        Value::Number(_) | Value::Layer(_) => Err(parser.error("layers go inside square brackets")),
    }
}

/// The inverse of [`parse`], with repeats folded.
pub(super) fn write(mut layers: &[Layer]) -> String {
    let mut terms = Vec::new();
    while !layers.is_empty() {
        let repeats = |length: usize| layers.chunks(length).take_while(|&block| block == &layers[..length]).count();
        // A term never ends inside a residual block.
        let block_ends = (1..=layers.len()).filter(|&length| layers[length - 1].back > 0);
        // The best term saves the most layers, and of equals it is the shortest.
        let saved_layers = |&length: &usize| (repeats(length) - 1) * length;
        let length = block_ends.rev().max_by_key(saved_layers).unwrap_or(layers.len());
        let items: Vec<String> = layers[..length].iter().map(write_layer).collect();
        terms.push(match repeats(length) {
            1 => format!("[{}]", items.join(",")),
            count => format!("[{}]*{count}", items.join(",")),
        });
        layers = &layers[length * repeats(length)..];
    }
    terms.join("+")
}

fn write_layer(&Layer { width, taps, back, inner, remembers }: &Layer) -> String {
    let letter = if remembers { 'R' } else { 'P' };
    match inner {
        Some(inner) if inner == width => format!("{letter}({width},{taps})"),
        Some(inner) => format!("{letter}({width},{taps},{inner})"),
        None if back == 1 => format!("({width},{taps})"),
        None => format!("({width},{taps},{back})"),
    }
}

impl Parser<'_> {
    fn sum(&mut self, depth: usize) -> Result<Value> {
        let mut value = self.product(depth)?;
        while self.take('+') {
            value = match (value, self.product(depth)?) {
                (Value::Number(a), Value::Number(b)) => Value::Number(a.saturating_add(b)),
                (Value::List(a), Value::List(b)) => self.list(&[a, b].concat(), 1)?,
                _ => return Err(self.error("+ joins two lists")),
            };
        }
        Ok(value)
    }

    fn product(&mut self, depth: usize) -> Result<Value> {
        let mut value = self.atom(depth)?;
        while self.take('*') {
            value = match (value, self.atom(depth)?) {
                (Value::Number(a), Value::Number(b)) => Value::Number(a.saturating_mul(b)),
                (Value::List(layers), Value::Number(count)) | (Value::Number(count), Value::List(layers)) => {
                    self.list(&layers, count)?
                }
                _ => return Err(self.error("* takes a list and a number")),
            };
        }
        Ok(value)
    }

    fn atom(&mut self, depth: usize) -> Result<Value> {
        let remembers = self.take('R');
        let is_projected = remembers || self.take('P');
        let close = if self.take('(') {
            ')'
        } else if is_projected {
            return Err(self.error(PROJECTED_FORMS));
        } else if self.take('[') {
            ']'
        } else {
            return self.number();
        };
        if depth == MAX_NESTING {
            return Err(self.error(&format!("brackets nest at most {MAX_NESTING} deep")));
        }
        let mut numbers = Vec::new();
        let mut layers = Vec::new();
        while !self.take(close) {
            let item = self.sum(depth + 1)?;
            // As in Python, one item in round brackets without a comma is just that item.
            if close == ')' && !is_projected && numbers.is_empty() && layers.is_empty() && self.take(close) {
                return Ok(item);
            }
            match item {
                Value::Number(number) => numbers.push(number),
                Value::Layer(layer) => layers.push(layer),
                Value::List(_) => return Err(self.error("a list holds layers, and lists are joined with +")),
            }
            if !self.take(',') && !self.rest.starts_with(close) {
                return Err(self.error(&format!("expected a comma or {close}")));
            }
        }
        let block = if remembers { Layer::remembering } else { Layer::projected };
        match (&numbers[..], layers.is_empty()) {
            (&[width, taps], true) if is_projected => Ok(Value::Layer(block(width, taps, width))),
            (&[width, taps, inner], true) if is_projected => Ok(Value::Layer(block(width, taps, inner))),
            _ if is_projected => Err(self.error(PROJECTED_FORMS)),
            ([], _) => self.list(&layers, 1),
            (&[width, taps], true) => Ok(Value::Layer(Layer::new(width, taps, 1))),
            (&[width, taps, back], true) => Ok(Value::Layer(Layer::new(width, taps, back))),
            _ => Err(self.error("a layer is (width, taps) or (width, taps, back)")),
        }
    }

    fn number(&mut self) -> Result<Value> {
        let rest = self.rest.trim_start_matches(|c: char| c.is_ascii_digit());
        let digits = &self.rest[..self.rest.len() - rest.len()];
        let problem = if digits.is_empty() { "expected a number or a bracket" } else { "the number is too large" };
        let number = digits.parse().map_err(|_| self.error(problem))?;
        self.rest = rest;
        Ok(Value::Number(number))
    }

    fn list(&self, layers: &[Layer], repeats: usize) -> Result<Value> {
        if layers.len().saturating_mul(repeats) > MAX_LAYERS {
            return Err(self.error(&format!("a model has at most {MAX_LAYERS} layers")));
        }
        Ok(Value::List(layers.repeat(repeats)))
    }

    /// Skips white space, then `symbol` if that is next.
    fn take(&mut self, symbol: char) -> bool {
        self.rest = self.rest.trim_start();
        let Some(rest) = self.rest.strip_prefix(symbol) else { return false };
        self.rest = rest;
        true
    }

    fn error(&self, problem: &str) -> Error {
        let parsed = &self.text[..self.text.len() - self.rest.len()];
        let column = parsed.chars().count() + 1;
        Error::Invalid(format!(
            "malformed layer list at character {column}: {problem} (an example is [(850,6)]*3+[(850,1)])"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Layers;
    use crate::random::Rng;

    #[test]
    fn reads_what_python_reads() {
        let a = Layer::new(8, 4, 1);
        let b = Layer::new(16, 1, 0);
        for text in [
            "[(8,4),(8,4),(16,1,0)]",
            " [ (8, 4) ] * 2\n + [(16, 1, 0)] * 1 ",
            "2*[(8,4,1,),]+[(16,1,0)]+[]*99999999999",
            "((8,4),)*2+((16,1,0),)",
            "([(8,4)]+[(8,4)])*1+([(2*8,1,0)])+[(1,1)]*0",
            "[[8,4],[8,4],[16,1,0]]",
            "[(8,4)]*(1+1)+[((16,1,0))]",
        ] {
            assert_eq!(parse(text).unwrap(), [a, a, b], "{text}");
        }
    }

    #[test]
    fn refuses_with_the_cause() {
        for (text, cause) in [
            ("", "character 1: expected a number"),
            ("[(8,4)", "character 7: expected a comma or ]"),
            ("[(8,4)(8,4)]", "expected a comma"),
            ("[(8,4)]x3", "character 8: expected + or *"),
            ("(8,4)", "square brackets"),
            ("(8,4)*3", "a list and a number"),
            ("[(8,4)]+3", "two lists"),
            ("[(8,)]", "(width, taps)"),
            ("[(8,4,1,1)]", "(width, taps)"),
            ("[(8,4),3]", "(width, taps)"),
            ("[[(8,4)]]", "joined with +"),
            ("[(8,-4)]", "expected a number"),
            ("[(8,4)]*99999999999999999999999", "too large"),
            ("[(8,4)]*9999999999999999999*9", "at most 512 layers"),
            ("[(8,4)]*512+[(8,4)]", "at most 512 layers"),
            (&"(".repeat(100_000), "at most 16 deep"),
            ("[]", "1 to 512 layers, not 0"),
            ("[P(8)]", "P(width, taps)"),
            ("[R(8,4,4,1)]", "R(…) remembers"),
            ("[P[8,4]]", "P(width, taps)"),
            ("[P(8,4,0)]", "layer 1: a width"),
            ("[(0,4)]", "layer 1: a width"),
            ("[(4,850)]", "taps, not 850"),
            ("[(8,4),(8,4,3)]", "layer 2: its skip"),
        ] {
            let message = text.parse::<Layers>().unwrap_err().to_string();
            assert!(message.contains(cause), "{text}: {message}");
        }
    }

    #[test]
    fn reads_back_what_it_writes() {
        let mut rng = Rng::new(1);
        for _ in 0..500 {
            let count = 1 + rng.below(14);
            let layers: Vec<_> =
                (0..count).map(|_| Layer::new(1 + rng.below(2) as usize, 3, rng.below(2) as usize)).collect();
            assert_eq!(parse(&write(&layers)).unwrap(), layers);
        }
    }

    #[test]
    fn writes_repeats_of_whole_blocks() {
        let text = "[(8,1)]+[(4,1,0),(4,5,0),(8,1,3)]*3+[(9,1,0),(9,1,0),(16,1,3)]+[(16,2)]*4+[P(16,3)]*2+[R(16,3,9)]";
        assert_eq!(write(&parse(text).unwrap()), text);
    }

    #[test]
    fn survives_any_string_of_its_symbols() {
        let symbols = ["[", "]", "(", ")", ",", "*", "+", "3", "0", "P", "é", "(3,3)", "[(3,3)]", "99999999999"];
        let mut rng = Rng::new(2);
        let texts = (0..20_000).map(|_| (0..rng.below(9)).map(|_| symbols[rng.below(14) as usize]).collect::<String>());
        let lengths: Vec<usize> = texts.filter_map(|text| Some(parse(&text).ok()?.len())).collect();
        assert!(lengths.len() > 50 && lengths.iter().all(|&length| length <= MAX_LAYERS));
    }
}
