//! The JSON of an event: Salt's body, with our `event_id` and `seq`.

use brine_wire::MinionId;
use brine_wire::events::{Content, ContentError, EventId, EventKey, check_tag, json_text};
use brine_wire::value::{Map, Value, text};

/// The fields that the log sets in every event.
const LOG_FIELDS: [&str; 3] = ["_stamp", "event_id", "seq"];

/// The other fields that readers take for the master's word, which a flat event cannot set.
const CLAIMS: [&str; 5] = ["id", "cmd", "history", "reaction_depth", "reaction_key"];

/// An event of the master's own. Its id makes a commit that is tried again harmless.
pub(crate) struct OwnEvent {
    pub(super) id: EventId,
    pub(crate) body: Body,
    pub(super) audience: Audience,
}

/// Which logs are to have an event of the master's own.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Audience {
    Here,
    /// Of the events that have one key, each member logs the first.
    Cluster(Option<EventKey>),
}

impl OwnEvent {
    pub(crate) fn new(id: EventId, tag: String, data: Value) -> Result<Self, ContentError> {
        check_tag(&tag)?;
        Ok(Self { id, body: Body::own(tag, data), audience: Audience::Here })
    }

    pub(crate) fn for_audience(self, audience: Audience) -> Self {
        Self { audience, ..self }
    }
}

pub(crate) struct Body {
    pub(crate) tag: String,
    /// The inside of a JSON object.
    pub(crate) fields: String,
    /// It is copied from a peer by a master that is not yet in service, so it is no news.
    pub(super) is_history: bool,
}

impl Body {
    /// A map is the body itself. Any other value goes under `data`.
    pub(super) fn own(tag: String, data: Value) -> Self {
        let mut map = match data {
            Value::Object(map) => map,
            other => Map::from_iter([("data".to_owned(), other)]),
        };
        map.retain(|field, _| !LOG_FIELDS.contains(&field.as_str()));
        let object = text::encode_map(&map).into_bytes();
        Self { tag, fields: json_text(object[1..object.len() - 1].to_vec()), is_history: false }
    }

    /// `id` is the session's. All that the minion says stays under `tag` and `data`, except in a
    /// beacon's event, which Salt shows flat.
    pub(super) fn of_minion(minion: &MinionId, content: &Content) -> Result<Self, ContentError> {
        let data = json_text(content.check(Some(minion))?);
        if content.is_flat && content.tag.starts_with("salt/beacon/") {
            let mut map = text::decode_map(&data).ok_or(ContentError::Malformed)?;
            map.retain(|field, _| !CLAIMS.contains(&field.as_str()));
            map.insert("id", minion.as_str().into());
            return Ok(Self::own(content.tag.clone(), map.into()));
        }
        let (id, tag) = (Value::from(minion.as_str()), Value::from(content.tag.as_str()));
        let mut fields = format!(r#""id":{id},"tag":{tag},"data":{data},"cmd":"_minion_event""#);
        fields.extend(content.reaction_depth.map(|depth| format!(r#","reaction_depth":{depth}"#)));
        Ok(Self { tag: content.tag.clone(), fields, is_history: false })
    }

    pub(super) fn finish(&self, wall: u64, id: EventId, seq: u64) -> String {
        let (fields, comma) = (&self.fields, if self.fields.is_empty() { "" } else { "," });
        let time = jiff::Timestamp::from_microsecond(wall as i64).unwrap_or_default();
        let stamp = time.display_with_offset(jiff::tz::Offset::UTC);
        let history = if self.is_history { r#""history":true,"# } else { "" };
        format!(
            r#"{{{fields}{comma}"_stamp":"{stamp:.6}",{history}"event_id":"{id}","seq":{seq}}}"#
        )
    }
}

/// The [`Body::fields`] from which the JSON was made.
pub(super) fn fields(json: &str) -> &str {
    json.rfind(r#","_stamp":"#).and_then(|end| json.get(1..end)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use brine_wire::value::json;

    use super::*;

    fn flat(tag: &str, data: Value) -> Result<Value, ContentError> {
        let content = Content { is_flat: true, ..Content::new(tag.into(), &data, None) };
        let body = Body::of_minion(&"web".parse().unwrap(), &content)?;
        Ok(serde_json::from_str(&body.finish(0, EventId([0; 16]), 7)).unwrap())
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
