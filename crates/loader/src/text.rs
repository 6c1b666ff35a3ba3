//! Text files, as people save them.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// The first bytes of `.xlsx` and of `.xls`.
const WORKBOOKS: [&[u8]; 2] = [b"PK\x03\x04", b"\xd0\xcf\x11\xe0"];

/// Takes UTF-8, with a byte order mark or without, and the UTF-16 that Notepad and PowerShell write.
pub fn read_text(path: &Path) -> Result<String> {
    decode_text(&fs::read(path).map_err(Error::io(path))?, path)
}

/// Also makes every line end in a newline alone, whichever system saved it.
pub fn read_lines(path: &Path) -> Result<String> {
    Ok(read_text(path)?.replace("\r\n", "\n").replace('\r', "\n"))
}

/// The same encodings as a stream of UTF-8, for a file that may not fit in memory. UTF-8 itself is passed on unchecked.
pub fn open_text(path: &Path) -> Result<impl BufRead + use<>> {
    let mut file = BufReader::new(File::open(path).map_err(Error::io(path))?);
    let unmarked = Some(unmarked_encoding(file.fill_buf().map_err(Error::io(path))?)).filter(|&it| it != UTF_8);
    let mut decoder = DecodeReaderBytesBuilder::new();
    Ok(BufReader::new(decoder.encoding(unmarked).bom_override(true).utf8_passthru(true).strip_bom(true).build(file)))
}

/// Also takes the Windows-1252 that Excel saves CSV in. `bytes` have been read from `path`.
pub fn spreadsheet_text(bytes: &[u8], path: &Path) -> Result<String> {
    if WORKBOOKS.iter().any(|magic| bytes.starts_with(magic)) {
        return Err(Error::invalid(path, "it is a workbook. Save it as CSV"));
    }
    if str::from_utf8(bytes).is_err() && !bytes.contains(&0) {
        return Ok(WINDOWS_1252.decode(bytes).0.into());
    }
    decode_text(bytes, path)
}

/// The library goes by a byte order mark. It cannot tell UTF-16 that has none, which earlier releases read.
fn unmarked_encoding(start: &[u8]) -> &'static Encoding {
    match start {
        [1..=255, 0, _, 0, ..] => UTF_16LE,
        [0, 1..=255, 0, ..] => UTF_16BE,
        _ => UTF_8,
    }
}

/// [`read_text`], for bytes that have been read from `path`.
pub fn decode_text(bytes: &[u8], path: &Path) -> Result<String> {
    let (text, encoding, is_malformed) = unmarked_encoding(bytes).decode(bytes);
    if !is_malformed {
        return Ok(text.into());
    }
    if encoding != UTF_8 {
        return Err(Error::invalid(path, "it is cut short, or is not the UTF-16 that it claims to be"));
    }
    let line = bytes[..Encoding::utf8_valid_up_to(bytes)].split(|&byte| byte == b'\n').count();
    Err(Error::invalid(path, format!("line {line} is not UTF-8. Save the file as UTF-8")))
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    parse_json(&read_text(path)?, path)
}

pub(crate) fn parse_json<T: DeserializeOwned>(text: &str, path: &Path) -> Result<T> {
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(text)).map_err(|e| Error::invalid(path, e))
}

/// With its keys sorted, for JSON that is hashed: the order in which they were set must change no hash.
pub fn canonical_json(mut value: serde_json::Value) -> String {
    value.sort_all_objects();
    value.to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unicode_is_read_with_a_mark_or_without_and_damage_is_named() {
        let decode = |bytes: &[u8]| decode_text(bytes, Path::new("file")).map_err(|error| error.to_string());
        let text = "aé\n你 👩";
        for saved in [text.to_owned(), format!("\u{feff}{text}")] {
            assert_eq!(decode(saved.as_bytes()).unwrap(), text);
            let damaged = [saved.as_bytes(), b"\n\xe9"].concat();
            assert!(decode(&damaged).unwrap_err().contains("line 3 is not UTF-8"));
            for order in [u16::to_le_bytes, u16::to_be_bytes] {
                let bytes: Vec<_> = saved.encode_utf16().flat_map(order).collect();
                assert_eq!(decode(&bytes).unwrap(), text);
                for lost in [1, 2] {
                    assert!(decode(&bytes[..bytes.len() - lost]).unwrap_err().contains("cut short"));
                }
            }
        }
    }
}
