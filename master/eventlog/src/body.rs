//! Builds an event's JSON: Salt's body plus Brine's `event_id` and `seq`.

use brine_wire::MinionId;
use brine_wire::minion::events::{
    ContentError, EventContent, EventId, EventKey, check_tag, json_text,
};
use brine_wire::value::{Map, Value, text};

/// The fields that the log sets in every event.
const LOG_FIELDS: [&str; 3] = ["_stamp", "event_id", "seq"];

/// Other fields that readers trust to come from the master. They are stripped from flat events.
const RESERVED_FIELDS: [&str; 5] = ["id", "cmd", "history", "reaction_depth", "reaction_key"];

/// An event published by this master. Its id makes retrying a commit idempotent.
pub struct MasterEvent {
    pub(super) id: EventId,
    pub body: Body,
    pub(super) recipients: Recipients,
}

/// Which members log a master event.
#[derive(Debug, Clone, Copy)]
pub enum Recipients {
    Local,
    /// Every member. Each logs only the first event with a given key.
    Cluster(Option<EventKey>),
}

impl MasterEvent {
    pub fn new(id: EventId, tag: String, data: Value) -> Result<Self, ContentError> {
        check_tag(&tag)?;
        Ok(Self { id, body: Body::from_value(tag, data), recipients: Recipients::Local })
    }

    pub fn with_recipients(self, recipients: Recipients) -> Self {
        Self { recipients, ..self }
    }
}

pub struct Body {
    pub tag: String,
    /// The members of a JSON object, without the braces.
    pub fields: String,
    /// The event was replicated before this master began serving, so it must not trigger reactions.
    pub(super) is_history: bool,
}

impl Body {
    /// Uses a map as the body itself, and puts any other value under `data`.
    pub(super) fn from_value(tag: String, data: Value) -> Self {
        let mut map = match data {
            Value::Object(map) => map,
            other => Map::from_iter([("data".to_owned(), other)]),
        };
        map.retain(|field, _| !LOG_FIELDS.contains(&field.as_str()));
        let object = text::encode_map(&map).into_bytes();
        Self { tag, fields: json_text(object[1..object.len() - 1].to_vec()), is_history: false }
    }

    /// Builds the body of a minion's event. `id` comes from the authenticated session. What the
    /// minion sent stays under `tag` and `data`, except in beacon events, which are flat in Salt.
    pub(super) fn from_minion(
        minion: &MinionId,
        content: &EventContent,
    ) -> Result<Self, ContentError> {
        let data = json_text(content.check(Some(minion))?);
        if content.is_flat && content.tag.starts_with("salt/beacon/") {
            let mut map = text::decode_map(&data).ok_or(ContentError::Malformed)?;
            map.retain(|field, _| !RESERVED_FIELDS.contains(&field.as_str()));
            map.insert("id", minion.as_str().into());
            return Ok(Self::from_value(content.tag.clone(), map.into()));
        }
        let (id, tag) = (Value::from(minion.as_str()), Value::from(content.tag.as_str()));
        let mut fields = format!(r#""id":{id},"tag":{tag},"data":{data},"cmd":"_minion_event""#);
        fields.extend(content.reaction_depth.map(|depth| format!(r#","reaction_depth":{depth}"#)));
        Ok(Self { tag: content.tag.clone(), fields, is_history: false })
    }

    pub(super) fn to_json(&self, wall: u64, id: EventId, seq: u64) -> String {
        let (fields, comma) = (&self.fields, if self.fields.is_empty() { "" } else { "," });
        let time = jiff::Timestamp::from_microsecond(wall as i64).unwrap_or_default();
        let stamp = time.display_with_offset(jiff::tz::Offset::UTC);
        let history = if self.is_history { r#""history":true,"# } else { "" };
        format!(
            r#"{{{fields}{comma}"_stamp":"{stamp:.6}",{history}"event_id":"{id}","seq":{seq}}}"#
        )
    }
}

/// Recovers [`Body::fields`] from an event's JSON.
pub(super) fn fields(json: &str) -> &str {
    json.rfind(r#","_stamp":"#).and_then(|end| json.get(1..end)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use brine_wire::value::json;

    use super::*;

    fn flat(tag: &str, data: Value) -> Result<Value, ContentError> {
        let content = EventContent { is_flat: true, ..EventContent::new(tag.into(), &data, None) };
        let body = Body::from_minion(&"web".parse().unwrap(), &content)?;
        Ok(serde_json::from_str(&body.to_json(0, EventId([0; 16]), 7)).unwrap())
    }

    #[test]
    fn a_flat_event_cannot_set_what_the_master_sets() {
        let forged =
            json!({"id": "db", "seq": 1, "event_id": "x", "_stamp": 0, "history": true, "1m": 2});
        let expected = json!({
            "1m": 2, "id": "web", "_stamp": "1970-01-01T00:00:00.000000+00:00",
            "event_id": "0".repeat(32), "seq": 7,
        });
        assert_eq!(flat("salt/beacon/web/load/", forged.clone()), Ok(expected));
        assert_eq!(flat("app/other", forged.clone()).unwrap()["data"], forged);
        assert_eq!(flat("salt/beacon/web/load/", json!([1])), Err(ContentError::Malformed));
    }
}
