//! Turns a file's bytes into UTF-8: undoes compression and UTF-16, and refuses formats that are not text.

use std::io::{self, BufRead, BufReader, Read};

use bzip2::read::MultiBzDecoder;
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use lzma_rust2::XzReader;

pub(super) type Source = Box<dyn Read + Send>;

/// Where a tar archive has its signature, which is the latest of all.
const TAR_SIGNATURE_AT: usize = 257;
const HEAD_BYTES: u64 = TAR_SIGNATURE_AT as u64 + 8;
/// Four times what `xz -9` needs.
const MAX_XZ_MEMORY_KIB: u32 = 260 << 10;
/// Reddit's dumps and other large corpora are written with `zstd --long=31`, which is the format's largest window.
const MAX_ZSTD_WINDOW_LOG: u32 = 31;

/// The text in `source`, without a byte-order mark. The content decides how it is read, not the name.
pub(super) fn decode(source: Source) -> io::Result<Source> {
    let (mut head, mut source) = peek(source)?;
    if let Some(compression) = Compression::of(&head) {
        let decoder = compression.decoder(source)?;
        (head, source) = peek(Box::new(Decompressed { decoder, compression }))?;
    }
    if let Some(problem) = foreign_format(&head) {
        return Err(io::Error::other(problem));
    }
    // The decoder waits for three bytes, while the writer of a shorter first line may be waiting for its answer. Every
    // byte-order mark starts at 0xef or above, so other text can do without it.
    if head.first().is_none_or(|&byte| byte < 0xef) {
        return Ok(source);
    }
    if head.starts_with(b"\xff\xfe") || head.starts_with(b"\xfe\xff") {
        source = Box::new(WholePairs { source, is_odd: false });
    }
    Ok(Box::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(source)))
}

/// `train.txt` for `train.txt.gz`.
pub(crate) fn without_compression_suffix(name: &str) -> &str {
    let suffixes = [".gz", ".zst", ".zstd", ".xz", ".bz2"];
    suffixes.into_iter().find_map(|suffix| name.strip_suffix(suffix)).unwrap_or(name)
}

/// The first bytes, but none past the first line, and the source with those bytes put back.
fn peek(source: Source) -> io::Result<(Vec<u8>, Source)> {
    let mut source = BufReader::new(source);
    let mut head = Vec::new();
    (&mut source).take(HEAD_BYTES).read_until(b'\n', &mut head)?;
    let arrived = [&head, source.buffer()].concat();
    Ok((head, Box::new(io::Cursor::new(arrived).chain(source.into_inner()))))
}

/// A sentence could start with these letters, but would not go on with control characters.
pub(super) fn is_parquet(head: &[u8]) -> bool {
    head.starts_with(b"PAR1") && head.iter().any(|byte| byte.is_ascii_control() && !byte.is_ascii_whitespace())
}

/// What is wrong with a file that starts with `head`, if it has a format that corpora come in and that is not read.
fn foreign_format(head: &[u8]) -> Option<&'static str> {
    let tar_signature = head.get(TAR_SIGNATURE_AT..).unwrap_or_default();
    if tar_signature.starts_with(b"ustar\0") || tar_signature.starts_with(b"ustar  \0") {
        return Some("is a tar archive; unpack it, and name the files inside");
    }
    if Compression::of(head).is_some() {
        return Some("is compressed twice; decompress it once");
    }
    if is_parquet(head) {
        return Some("is a Parquet file, which is read from its end; name the file itself, and do not compress it");
    }
    let arrow = "is an Arrow file; convert it to Parquet, as the to_parquet of Hugging Face's datasets does";
    let signatures: [(&[u8], &str); 9] = [
        (b"PK\x03\x04", "is a zip archive; unpack it, and name the files inside"),
        (b"7z\xbc\xaf\x27\x1c", "is a 7-Zip archive; unpack it, and name the files inside"),
        (b"Rar!\x1a\x07", "is a RAR archive; unpack it, and name the files inside"),
        (b"\x04\x22\x4d\x18", "is compressed with LZ4; decompress it first"),
        (b"ARROW1\0", arrow),
        (b"\xff\xff\xff\xff", arrow),
        (b"\x93NUMPY", "is a NumPy array; name it .npy to have its token ids read"),
        (b"SQLite format 3\0", "is an SQLite database; export its text as JSON Lines"),
        (b"%PDF-", "is a PDF; extract its text, as pdftotext does"),
    ];
    signatures.into_iter().find(|(signature, _)| head.starts_with(signature)).map(|(_, problem)| problem)
}

#[derive(Clone, Copy)]
enum Compression {
    Gzip,
    Zstd,
    Xz,
    Bzip2,
}

impl Compression {
    fn of(head: &[u8]) -> Option<Compression> {
        match head {
            [0x1f, 0x8b, ..] => Some(Compression::Gzip),
            // The second is a frame without text, with which pzstd starts its files.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Compression::Zstd),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Compression::Xz),
            // Text could start with these letters, but not go on as a first block or the end of an empty stream does.
            [b'B', b'Z', b'h', _, rest @ ..] if rest.starts_with(b"1AY&SY") || rest.starts_with(b"\x17rE8P\x90") => {
                Some(Compression::Bzip2)
            }
            _ => None,
        }
    }

    /// Each decoder goes on after the first frame, since files get concatenated.
    fn decoder(self, source: Source) -> io::Result<Source> {
        Ok(match self {
            Compression::Gzip => Box::new(MultiGzDecoder::new(source)),
            Compression::Zstd => {
                let mut decoder = zstd::Decoder::new(source)?;
                decoder.window_log_max(MAX_ZSTD_WINDOW_LOG)?;
                Box::new(decoder)
            }
            Compression::Xz => Box::new(XzReader::new_mem_limit(BufReader::new(source), true, MAX_XZ_MEMORY_KIB)),
            Compression::Bzip2 => Box::new(MultiBzDecoder::new(source)),
        })
    }

    fn name(self) -> &'static str {
        match self {
            Compression::Gzip => "gzip",
            Compression::Zstd => "zstd",
            Compression::Xz => "xz",
            Compression::Bzip2 => "bzip2",
        }
    }
}

/// Names the format in a decoder's errors.
struct Decompressed {
    decoder: Source,
    compression: Compression,
}

impl Read for Decompressed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.decoder.read(buffer).map_err(|cause| {
            let format = self.compression.name();
            let problem = match cause.kind() {
                io::ErrorKind::OutOfMemory => format!("needs too much memory as {format}; decompress it in a pipe"),
                _ => format!("cannot be decompressed as {format}, and may be cut short"),
            };
            io::Error::new(cause.kind(), format!("{problem} ({cause})"))
        })
    }
}

/// Refuses UTF-16 that ends with half of a unit, which the decoder would take for U+FFFD.
struct WholePairs {
    source: Source,
    is_odd: bool,
}

impl Read for WholePairs {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.source.read(buffer)?;
        self.is_odd ^= read % 2 == 1;
        if read == 0 && self.is_odd && !buffer.is_empty() {
            return Err(io::Error::other("is cut short: its UTF-16 ends in the middle of a character"));
        }
        Ok(read)
    }
}
