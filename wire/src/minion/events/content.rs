//! An event's tag and data, and the validation that both minion and master apply.

use serde::{Deserialize, Serialize};

use super::EventKey;
use crate::types::packed::{self, PackedError, Reader, Token};
use crate::value::{Value, text};
use crate::{MinionId, limits};

/// The longest tag.
pub const TAG_BYTES: usize = 1024;

/// Tag prefixes reserved for the master.
const RESERVED_PREFIXES: [&str; 2] = ["salt/", "brine/"];

/// Reserved prefixes that a minion may use when its own id follows.
const MINION_PREFIXES: [&str; 2] = ["salt/minion/", "salt/beacon/"];

/// Like [`MINION_PREFIXES`], but a job id comes before the minion's id.
const STATE_RESULT: &str = "salt/state_result/";

/// Why an event cannot be sent or logged.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ContentError {
    #[error("the tag has {0} bytes, and must have 1 to {TAG_BYTES}")]
    TagLength(usize),
    #[error("the tag contains the control character {0:?}")]
    TagControl(char),
    #[error(
        "the tag {0:?} is reserved: under salt/ and brine/, a minion may use only \
         salt/minion/ID/..., salt/beacon/ID/... and salt/state_result/JID/ID/... with its own id"
    )]
    Reserved(String),
    #[error("the event has {0} bytes, and the limit is 1 MiB")]
    TooLarge(usize),
    #[error("the event's data is nested more than {max} levels deep", max = limits::DEPTH)]
    TooDeep,
    #[error("the event's data is not well-formed")]
    Malformed,
}

impl From<PackedError> for ContentError {
    fn from(_: PackedError) -> Self {
        Self::Malformed
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct EventContent {
    pub tag: String,
    /// One [`packed`](crate::types::packed) value.
    #[serde(with = "serde_bytes")]
    pub data: Vec<u8>,
    /// The data is a map that forms the event's body directly, as for a beacon.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_flat: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<EventKey>,
    /// For an event sent by a reaction, the length of the chain of reactions that led to it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reaction_depth: Option<u8>,
}

impl EventContent {
    pub fn new(tag: String, data: &Value, key: Option<&str>) -> Self {
        Self {
            tag,
            data: packed::pack_value(data),
            is_flat: false,
            key: key.map(EventKey::new),
            reaction_depth: None,
        }
    }

    pub fn bytes(&self) -> usize {
        self.tag.len() + self.data.len()
    }

    /// Checks that `sender` may send this event, and returns the data as JSON. With no sender, any
    /// minion's tags are allowed.
    pub fn check(&self, sender: Option<&MinionId>) -> Result<Vec<u8>, ContentError> {
        check_tag(&self.tag)?;
        if !may_use(&self.tag, sender) {
            return Err(ContentError::Reserved(self.tag.clone()));
        }
        if self.bytes() > limits::RECORD_BYTES {
            return Err(ContentError::TooLarge(self.bytes()));
        }
        let mut json = Vec::with_capacity(2 * self.data.len());
        write_json(&mut Reader::new(&self.data), limits::DEPTH, &mut json)?;
        Ok(json)
    }
}

/// Checks that a tag has 1 to 1024 bytes and no control characters.
pub fn check_tag(tag: &str) -> Result<(), ContentError> {
    if !(1..=TAG_BYTES).contains(&tag.len()) {
        return Err(ContentError::TagLength(tag.len()));
    }
    tag.chars().find(|c| c.is_control()).map_or(Ok(()), |c| Err(ContentError::TagControl(c)))
}

/// Escapes a name for use as one segment of a tag. Otherwise the minions `web` and `web/1` would
/// both own `salt/minion/web/1/start`.
pub fn escape_tag_part(name: &impl std::borrow::Borrow<str>) -> String {
    name.borrow().replace('%', "%25").replace('/', "%2F")
}

/// Makes JSON safe to print by escaping DEL and the C1 controls, which JSON allows unescaped.
pub fn json_text(json: Vec<u8>) -> String {
    let json = String::from_utf8(json).expect("JSON is written as UTF-8");
    if !json.bytes().any(|byte| byte == 0x7f || byte == 0xc2) {
        return json;
    }
    let mut text = String::with_capacity(json.len());
    for c in json.chars() {
        match c.is_control() {
            true => text.push_str(&format!("\\u{:04x}", u32::from(c))),
            false => text.push(c),
        }
    }
    text
}

fn may_use(tag: &str, sender: Option<&MinionId>) -> bool {
    let after_jid = || Some(tag.strip_prefix(STATE_RESULT)?.split_once('/')?.1);
    let owned =
        MINION_PREFIXES.iter().find_map(|prefix| tag.strip_prefix(prefix)).or_else(after_jid);
    match owned.and_then(|rest| rest.split_once('/')) {
        Some((owner, _)) => sender.is_none_or(|sender| escape_tag_part(sender) == owner),
        None => !RESERVED_PREFIXES.iter().any(|prefix| tag.starts_with(prefix)),
    }
}

/// Writes the same JSON as [`text::encode`], without building the value.
fn write_json(reader: &mut Reader, levels: usize, json: &mut Vec<u8>) -> Result<(), ContentError> {
    let (is_marked, token) = (reader.is_at_scalar_text(), reader.token()?);
    match token {
        Token::Null => text::write_scalar(json, (), false),
        Token::Bool(flag) => text::write_scalar(json, flag, false),
        Token::Unsigned(number) => text::write_scalar(json, number, false),
        Token::Signed(number) => text::write_scalar(json, number, false),
        Token::Float(number) => text::write_scalar(json, number, false),
        Token::Text(scalar) => text::write_scalar(json, scalar, is_marked),
        Token::List(len) | Token::Map(len) => {
            let levels = levels.checked_sub(1).ok_or(ContentError::TooDeep)?;
            let is_map = matches!(token, Token::Map(_));
            json.push(if is_map { b'{' } else { b'[' });
            for index in 0..len {
                json.extend((index > 0).then_some(b','));
                if is_map {
                    let is_marked = reader.is_at_scalar_text();
                    text::write_scalar(json, reader.key()?, is_marked);
                    json.push(b':');
                }
                write_json(reader, levels, json)?;
            }
            json.push(if is_map { b'}' } else { b']' });
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::value::json;

    fn check(minion: &str, tag: &str, data: Value) -> Result<String, ContentError> {
        EventContent::new(tag.into(), &data, None)
            .check(Some(&minion.parse().unwrap()))
            .map(json_text)
    }

    #[test]
    fn data_becomes_the_same_json_with_no_bare_control_character() {
        let data = json!({"z": [null, true, -1, u64::MAX, 2.0, {}], "a\n": "£\u{9b}\u{7f}\u{1b}"});
        let text = check("m", "t", data.clone()).unwrap();
        assert!(!text.contains(char::is_control));
        assert_eq!(serde_json::from_str::<Value>(&text).unwrap().to_string(), data.to_string());
    }

    #[test]
    fn a_reserved_tag_has_at_most_one_owner() {
        let owners = |tag| {
            let minions = ["web", "web/1", "web%2F1"].into_iter();
            minions.filter(|minion| check(minion, tag, json!(1)).is_ok()).collect::<Vec<_>>()
        };
        assert_eq!(owners("salt/minion/web/1/start"), ["web"]);
        assert_eq!(owners("salt/beacon/web%2F1/inotify//etc"), ["web/1"]);
        assert_eq!(owners("salt/minion/web%252F1/start"), ["web%2F1"]);
        assert_eq!(owners("salt/state_result/1/web/1/done"), ["web"]);
        for tag in ["salt/auth", "salt/minion/web", "salt/minion/web2/start", "brine/x"] {
            assert!(owners(tag).is_empty(), "{tag}");
        }
        assert_eq!(owners("salty/web").len(), 3);
    }

    #[test]
    fn each_limit_holds_exactly() {
        let nested = |levels| (0..levels).fold(json!(1), |inner, _| json!([inner]));
        assert!(check("m", &"t".repeat(1024), nested(64)).is_ok());
        assert_eq!(check("m", "t", nested(65)), Err(ContentError::TooDeep));
        assert_eq!(check("m", &"t".repeat(1025), json!(1)), Err(ContentError::TagLength(1025)));
        assert_eq!(check("m", "", json!(1)), Err(ContentError::TagLength(0)));
        assert_eq!(check("m", "a\tb", json!(1)), Err(ContentError::TagControl('\t')));
        let text = |bytes: usize| json!("x".repeat(bytes - 6));
        assert!(check("m", "t", text(1 << 20)).is_ok());
        assert_eq!(check("m", "t", text((1 << 20) + 1)), Err(ContentError::TooLarge(1_048_577)));
    }
}
