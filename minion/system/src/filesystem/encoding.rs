//! The `encoding` and `encoding_errors` arguments, which take the names of Python's codecs.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

const BOM: char = '\u{feff}';

#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Encoding {
    name: String,
    form: Form,
    /// The text begins with a byte order mark.
    has_bom: bool,
}

#[derive(Clone)]
enum Form {
    Utf8,
    /// UTF-16 or UTF-32, by the number of bytes in a unit.
    Wide {
        unit: usize,
        is_big_endian: bool,
    },
    /// The character of each byte, if it has one.
    SingleByte(Vec<Option<char>>),
}

/// What to write for a character that the encoding does not have.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Unencodable {
    #[default]
    Strict,
    Ignore,
    Replace,
    XmlCharRefReplace,
    BackslashReplace,
}

impl TryFrom<String> for Encoding {
    type Error = anyhow::Error;

    fn try_from(name: String) -> Result<Self> {
        let wide = |unit, is_big_endian| Form::Wide { unit, is_big_endian };
        let up_to = |last| Form::SingleByte((0..=last).map(|it: u8| Some(it.into())).collect());
        let (form, has_bom) = match &*simplified(&name) {
            "utf8" | "utf" | "u8" => (Form::Utf8, false),
            "utf8sig" => (Form::Utf8, true),
            "utf16" => (wide(2, false), true),
            "utf16le" => (wide(2, false), false),
            "utf16be" => (wide(2, true), false),
            "utf32" => (wide(4, false), true),
            "utf32le" => (wide(4, false), false),
            "utf32be" => (wide(4, true), false),
            "ascii" | "usascii" => (up_to(127), false),
            "latin1" | "latin" | "l1" | "iso88591" => (up_to(255), false),
            other => (code_page(other).with_context(|| format!("{name} is not supported"))?, false),
        };
        Ok(Self { name, form, has_bom })
    }
}

fn simplified(name: &str) -> String {
    name.to_lowercase().replace(['-', '_', ' '], "")
}

fn code_page(name: &str) -> Option<Form> {
    let label = match name {
        "latin2" => "iso-8859-2".into(),
        "latin9" => "iso-8859-15".into(),
        "cp866" => "ibm866".into(),
        _ => [
            ("iso8859", "iso-8859-"),
            ("cp", "windows-"),
            ("windows", "windows-"),
            ("koi8", "koi8-"),
        ]
        .iter()
        .find_map(|(prefix, start)| Some(format!("{start}{}", name.strip_prefix(prefix)?)))?,
    };
    // Some labels select a similar encoding of another name.
    let page = encoding_rs::Encoding::for_label(label.as_bytes())
        .filter(|page| page.is_single_byte() && page.name().eq_ignore_ascii_case(&label))?;
    let decode =
        |byte| page.decode_without_bom_handling_and_without_replacement(&[byte])?.chars().next();
    Some(Form::SingleByte((0..=255).map(decode).collect()))
}

impl Encoding {
    /// An error does not show the character, since the text may be a secret.
    pub fn encode(&self, text: &str, unencodable: Unencodable) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(text.len());
        for c in self.has_bom.then_some(BOM).into_iter().chain(text.chars()) {
            let code = u32::from(c);
            match &self.form {
                Form::Utf8 => bytes.extend(c.encode_utf8(&mut [0; 4]).as_bytes()),
                Form::Wide { unit: 2, is_big_endian } => {
                    for unit in c.encode_utf16(&mut [0; 2]) {
                        bytes.extend(if *is_big_endian {
                            unit.to_be_bytes()
                        } else {
                            unit.to_le_bytes()
                        });
                    }
                }
                Form::Wide { is_big_endian: true, .. } => bytes.extend(code.to_be_bytes()),
                Form::Wide { .. } => bytes.extend(code.to_le_bytes()),
                Form::SingleByte(table) => match table.iter().position(|it| *it == Some(c)) {
                    Some(byte) => bytes.push(byte as u8),
                    None => bytes.extend(self.substitute(code, unencodable)?.bytes()),
                },
            }
        }
        Ok(bytes)
    }

    fn substitute(&self, code: u32, unencodable: Unencodable) -> Result<String> {
        Ok(match (unencodable, code) {
            (Unencodable::Strict, _) => {
                bail!("the text has a character that is not in {}", self.name)
            }
            (Unencodable::Ignore, _) => String::new(),
            (Unencodable::Replace, _) => "?".into(),
            (Unencodable::XmlCharRefReplace, _) => format!("&#{code};"),
            (Unencodable::BackslashReplace, ..=0xff) => format!("\\x{code:02x}"),
            (Unencodable::BackslashReplace, 0x100..=0xffff) => format!("\\u{code:04x}"),
            (Unencodable::BackslashReplace, _) => format!("\\U{code:08x}"),
        })
    }

    /// Decodes a file, and adopts its byte order and byte order mark, so that encoding the text
    /// gives the same bytes.
    pub fn decode(&mut self, bytes: &[u8]) -> Result<String> {
        if let Form::Wide { unit, is_big_endian } = &mut self.form
            && self.has_bom
        {
            *is_big_endian = bytes.starts_with(&u32::from(BOM).to_be_bytes()[4 - *unit..]);
        }
        let text = match &self.form {
            Form::Utf8 => String::from_utf8(bytes.into()).ok(),
            Form::SingleByte(table) => {
                bytes.iter().map(|byte| *table.get(usize::from(*byte))?).collect()
            }
            &Form::Wide { unit, is_big_endian } => {
                ensure!(bytes.len().is_multiple_of(unit), "it is not {}", self.name);
                let push = |code: u32, byte: &u8| code << 8 | u32::from(*byte);
                let codes = bytes.chunks(unit).map(|it| match is_big_endian {
                    true => it.iter().fold(0, push),
                    false => it.iter().rfold(0, push),
                });
                match unit {
                    2 => char::decode_utf16(codes.map(|it| it as u16)).map(Result::ok).collect(),
                    _ => codes.map(char::from_u32).collect(),
                }
            }
        };
        let text: String = text.with_context(|| format!("it is not {}", self.name))?;
        self.has_bom = text.starts_with(BOM);
        Ok(text.strip_prefix(BOM).unwrap_or(&text).into())
    }
}
