//! Text files, as people save them.

use std::fs;
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// Takes UTF-8, with a byte order mark or without, and the UTF-16 that Notepad and PowerShell write.
pub fn read_text(path: &Path) -> Result<String> {
    decode(fs::read(path).map_err(Error::io(path))?, path)
}

/// Also makes every line end in a newline alone, whichever system saved it.
pub fn read_lines(path: &Path) -> Result<String> {
    Ok(read_text(path)?.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Also takes the Windows-1252 that Excel saves CSV in.
pub fn read_spreadsheet_text(path: &Path) -> Result<String> {
    let bytes = fs::read(path).map_err(Error::io(path))?;
    if bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(b"\xd0\xcf\x11\xe0") {
        return Err(Error::invalid(path, "it is a workbook. Save it as CSV"));
    }
    if str::from_utf8(&bytes).is_err() && !bytes.contains(&0) {
        return Ok(encoding_rs::WINDOWS_1252.decode(&bytes).0.into());
    }
    decode(bytes, path)
}

fn decode(bytes: Vec<u8>, path: &Path) -> Result<String> {
    let wide = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = bytes.as_chunks();
        let text = String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>());
        text.ok()
            .filter(|_| odd.is_empty())
            .ok_or_else(|| Error::invalid(path, "it is cut short, or is not the UTF-16 that it claims to be"))
    };
    match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [1..=255, 0, _, 0, ..] => wide(&bytes, u16::from_le_bytes),
        [0, 1..=255, 0, ..] => wide(&bytes, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => str::from_utf8(rest).map(Into::into).map_err(|error| {
            let line = 1 + rest[..error.valid_up_to()].iter().filter(|&&byte| byte == b'\n').count();
            Error::invalid(path, format!("line {line} is not UTF-8. Save the file as UTF-8"))
        }),
    }
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    parse_json(&read_text(path)?, path)
}

pub(crate) fn parse_json<T: DeserializeOwned>(text: &str, path: &Path) -> Result<T> {
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(text)).map_err(|e| Error::invalid(path, e))
}
