use super::*;
use crate::random::Rng;

fn tokens(unit: Unit, lowercase: bool, line: &str) -> Vec<String> {
    let mut tokens = Vec::new();
    Tokenizer::new(unit, lowercase).split(line, true, |some| tokens.extend(some.iter().map(|&token| token.to_owned())));
    tokens
}

fn joined(unit: Unit, tokens: &[String]) -> String {
    let mut text = String::new();
    Tokenizer::new(unit, false).join(tokens.iter().map(String::as_str), &mut text);
    text
}

#[test]
fn whitespace_of_any_kind_separates() {
    let line = "\u{feff} Ab,\tc\u{a0}\u{3000}É ";
    assert_eq!(tokens(Unit::Whitespace, false, line), ["Ab,", "c", "É"]);
    assert_eq!(tokens(Unit::Whitespace, true, line), ["ab,", "c", "é"]);
    assert_eq!(tokens(Unit::Chars, false, line), ["A", "b", ",", " ", "c", " ", "É"]);
}

#[test]
fn fields_are_those_of_the_standard_library_for_every_character() {
    let text: String = ('\0'..='\u{ffff}').flat_map(|character| ['a', character]).collect();
    let mut fields = Vec::new();
    for_each_field(&text, |field| fields.push(field));
    assert!(fields.into_iter().eq(text.split_whitespace()));
}

#[test]
fn words_split_off_punctuation_but_stay_whole() {
    for (line, expected) in [
        ("‘Don’t!’ said Alice--again.", "‘ Don’t ! ’ said Alice - - again ."),
        ("(well-known, 3.14 or 1,000.)", "( well-known , 3.14 or 1,000 . )"),
        ("the dogs' <unk>, <b> x</s>", "the dogs ' <unk> , < b > x </s>"),
        ("मनुष्यों को। 人人生而自由，在", "मनुष्यों को । 人人生而自由 ， 在"),
    ] {
        assert_eq!(tokens(Unit::Words, false, line).join(" "), expected);
    }
}

#[test]
fn prose_joins_back_to_itself() {
    for line in [
        "‘Don’t!’ said Alice--again (twice); it cost $3.50, or 5%.",
        "He said, \"Go 'now' or _never_.\" Then \"no\" & <unk>...",
        "¿Qué? 自由，平等。",
    ] {
        for unit in [Unit::Whitespace, Unit::Words, Unit::Chars] {
            assert_eq!(joined(unit, &tokens(unit, false, line)), line);
        }
    }
}

#[test]
fn no_character_is_lost_and_more_tokens_only_extend_the_text() {
    let pieces = ["a", "É", "𝒜", "1", " ", "\u{a0}", "'", "’", "\"", "-", ".", "(", "<", "<unk>", "，"];
    let mut rng = Rng::new(1);
    for _ in 0..500 {
        let line: String = (0..rng.below(12)).map(|_| pieces[rng.below(pieces.len() as u64) as usize]).collect();
        for unit in [Unit::Whitespace, Unit::Words, Unit::Chars] {
            let tokens = tokens(unit, false, &line);
            assert!(tokens.iter().all(|token| !token.is_empty()));
            let text = joined(unit, &tokens);
            assert_eq!(text.replace(' ', ""), line.replace(char::is_whitespace, ""));
            assert!((0..tokens.len()).all(|count| text.starts_with(&joined(unit, &tokens[..count]))));
        }
    }
}
