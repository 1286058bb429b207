use std::io::Write;

use flate2::write::GzEncoder;

use super::*;

fn read_all(source: impl Read + Send + 'static) -> Result<Vec<String>> {
    let mut reader = LineReader::new(Path::new("text"), source)?;
    let mut lines = Vec::new();
    while let Some(line) = reader.next_line()? {
        lines.push(line.to_owned());
    }
    Ok(lines)
}

fn lines_of(bytes: &[u8]) -> Result<Vec<String>> {
    read_all(io::Cursor::new(bytes.to_vec()))
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn utf16(text: &str, bytes_of: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(bytes_of).collect()
}

/// A pipe whose writer has written these pieces and is waiting for an answer.
struct Waiting(std::collections::VecDeque<Vec<u8>>);

impl Read for Waiting {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.pop_front().expect("this read would block").as_slice().read(buffer)
    }
}

#[test]
fn every_way_of_saving_gives_the_same_lines() {
    for lines in [&["é 𝒜", "", " ", "b"][..], &["", "a"], &["a", "b"], &["a"]] {
        let clean = lines.join("\n") + "\n";
        let windows = clean.replace('\n', "\r\n");
        let (first, second) = clean.as_bytes().split_at(1);
        let variants = [
            clean.clone().into_bytes(),
            lines.join("\n").into_bytes(),
            windows.clone().into_bytes(),
            format!("\u{feff}{windows}").into_bytes(),
            utf16(&windows, u16::to_le_bytes),
            utf16(&clean, u16::to_be_bytes),
            [gzip(first), gzip(b""), gzip(second)].concat(),
            gzip(&utf16(&windows, u16::to_le_bytes)),
        ];
        for bytes in variants {
            assert_eq!(lines_of(&bytes).unwrap(), lines, "{bytes:?}");
        }
    }
    for nothing in [&b""[..], b"\xef\xbb\xbf", b"\xff\xfe", &gzip(b"")] {
        assert!(lines_of(nothing).unwrap().is_empty());
    }
}

#[test]
fn a_line_is_handed_over_without_reading_past_it() {
    for line in ["", "a", "ab", "abc", "é", "a longer line"] {
        let text = format!("{line}\n");
        let variants = [
            text.clone().into_bytes(),
            format!("{line}\r\n").into_bytes(),
            format!("\u{feff}{text}").into_bytes(),
            utf16(&text, u16::to_le_bytes),
            utf16(&text, u16::to_be_bytes),
        ];
        for bytes in variants {
            for piece in [1, 2, bytes.len()] {
                let pipe = Waiting(bytes.chunks(piece).map(Vec::from).collect());
                let mut reader = LineReader::new(Path::new("pipe"), pipe).unwrap();
                assert_eq!(reader.next_line().unwrap(), Some(line), "{bytes:?}");
                assert!(!reader.line_is_ready());
            }
        }
    }
}

#[test]
fn only_a_complete_line_is_ready() {
    for first in ["", "a", "ab", "abcd"] {
        let pipe = Waiting([format!("{first}\nsecond\nthi").into_bytes(), b"rd\n".to_vec()].into());
        let mut reader = LineReader::new(Path::new("pipe"), pipe).unwrap();
        for (line, is_ready) in [(first, true), ("second", false), ("third", false)] {
            assert_eq!(reader.next_line().unwrap(), Some(line));
            assert_eq!(reader.line_is_ready(), is_ready, "after {line:?}");
        }
    }
}

#[test]
fn bad_bytes_are_refused_with_their_line() {
    for mark in [&b""[..], b"\xef\xbb\xbf"] {
        let error = lines_of(&[mark, b"one\n\ncaf\xe9\n"].concat()).unwrap_err();
        assert_eq!(error.to_string(), "text: line 3 is not UTF-8 (at byte 4)");
    }
}

#[test]
fn cr_alone_ends_no_line_and_a_text_that_relies_on_it_is_refused() {
    assert_eq!(lines_of(b"a\rb\nc\rd").unwrap(), ["a\rb", "c\rd"]);
    assert_eq!(lines_of(b"a\r").unwrap(), ["a"]);
    assert_eq!(lines_of(b"a\r\r\n").unwrap(), ["a"]);
    for text in ["a\rb", "a 3\rb 2\r", "a b\rc d\re f\r\n", "a\rb\n\r\n", &"long\r".repeat(PIECE_BYTES)] {
        assert!(lines_of(text.as_bytes()).unwrap_err().to_string().starts_with("text: has lines that end with CR"));
    }
}

#[test]
fn utf16_needs_its_mark_and_an_unpaired_surrogate_is_one_replacement_character() {
    for (text, bytes_of) in ["é b\n", "\na", "人\n"]
        .into_iter()
        .flat_map(|text| [(text, u16::to_le_bytes as fn(_) -> _), (text, u16::to_be_bytes)])
    {
        let error = lines_of(&utf16(text, bytes_of)[2..]).unwrap_err().to_string();
        assert!(error.contains("UTF-16 without a byte-order mark") || error.contains("not UTF-8"), "{error}");
    }
    assert_eq!(lines_of(b"\xff\xfea\0\x00\xd8b\0").unwrap(), ["a\u{fffd}b"]);
}

#[test]
fn text_that_starts_with_the_letters_of_a_signature_is_text() {
    for line in ["PAR1 is a receptor", "BZh9 and more", "PK is short"] {
        assert_eq!(lines_of(line.as_bytes()).unwrap(), [line]);
    }
}

#[test]
fn truncated_gzip_is_refused() {
    let whole = gzip(b"one two three\nfour five six\n");
    for length in 2..whole.len() {
        assert!(lines_of(&whole[..length]).unwrap_err().to_string().starts_with("text: "), "{length}");
    }
}

#[test]
fn the_limit_without_a_space_is_exact_and_stops_endless_input() {
    let line_of = |bytes: usize, end: &'static [u8]| read_all(io::repeat(b'a').take(bytes as u64).chain(end));
    assert_eq!(line_of(MAX_WORD_BYTES, b"\r\n").unwrap().iter().map(String::len).collect::<Vec<_>>(), [MAX_WORD_BYTES]);
    for result in [line_of(MAX_WORD_BYTES + 1, b"\n"), read_all(io::repeat(b'a')), read_all(io::repeat(b' '))] {
        let error = result.map(drop).unwrap_err().to_string();
        assert_eq!(error, "text: line 1 is longer than the limit of 16 MiB for text without a space");
    }
}

/// One line of words that never ends.
struct Endless;

impl Read for Endless {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        buffer.fill(b'a');
        for byte in buffer.iter_mut().step_by(100) {
            *byte = b' ';
        }
        Ok(buffer.len())
    }
}

#[test]
fn an_endless_line_of_words_is_refused_whole_or_in_pieces() {
    assert!(read_all(Endless).unwrap_err().to_string().ends_with("limit of 64 MiB for a record"));
    let mut reader = LineReader::new(Path::new("text"), Endless).unwrap();
    reader.advance().unwrap();
    reader.line_bytes = MAX_LINE_BYTES - 10 * PIECE_BYTES;
    let error = (0..12).find_map(|_| reader.advance().err()).unwrap();
    assert_eq!(error.to_string(), "text: line 1 is longer than the limit of 1 GiB");
}

#[test]
fn a_long_line_comes_in_small_pieces_and_a_bad_byte_in_it_has_its_place() {
    let line = "é 人\t".repeat(PIECE_BYTES);
    let mut reader = LineReader::new(Path::new("text"), io::Cursor::new(format!("{line}\r\nb"))).unwrap();
    let mut joined = String::new();
    while reader.advance().unwrap() {
        let piece = reader.piece();
        assert!(piece.text.len() < PIECE_BYTES + 10 && (piece.starts_line || piece.text.starts_with([' ', '\t'])));
        joined.extend([piece.text, if piece.ends_line { "\n" } else { "" }]);
    }
    assert!(joined == format!("{line}\nb\n"));
    let error = lines_of(&[line.as_bytes(), b"\xff"].concat()).unwrap_err();
    assert_eq!(error.to_string(), format!("text: line 1 is not UTF-8 (at byte {})", line.len() + 1));
}
