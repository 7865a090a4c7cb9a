//! Looks into the text of a JSON value, which may be cut short. Reading the text, and not a parsed
//! value, keeps a numeric id as it is written.

use jiter::{Jiter, JiterError, Peek};

use super::id_field::FieldName;

/// A key, or an index in a list, and the text of its value.
pub(super) type Member<'a> = (String, &'a [u8]);

/// The members of an object or a list, up to and including the first that is not whole.
pub(super) fn members(json: &[u8]) -> Vec<Member<'_>> {
    let mut members = Vec::new();
    let _ = collect_members(json, &mut members);
    members
}

fn collect_members<'a>(json: &'a [u8], members: &mut Vec<Member<'a>>) -> Result<(), JiterError> {
    let mut jiter = Jiter::new(json);
    let kind = jiter.peek()?;
    let mut next = match kind {
        Peek::Object => jiter.known_object()?.map(str::to_owned),
        Peek::Array => jiter.known_array()?.map(|_| "0".to_owned()),
        _ => None,
    };
    while let Some(key) = next {
        let start = jiter.current_index();
        let skipped = jiter.next_skip();
        let end = if skipped.is_ok() { jiter.current_index() } else { json.len() };
        members.push((key, json[start..end].trim_ascii_start()));
        skipped?;
        next = match kind {
            Peek::Object => jiter.next_key()?.map(str::to_owned),
            _ => jiter.array_step()?.map(|_| members.len().to_string()),
        };
    }
    Ok(())
}

/// Follows a path whose keys are separated by colons. A key that itself has colons comes first. In
/// a list, a step is an index, or the key of a pair such as `{"Key": "Name", "Value": "web1"}`.
pub(super) fn find<'a>(json: &'a [u8], path: &str) -> Result<Option<&'a [u8]>, String> {
    let mut members = members(json);
    if json.starts_with(b"[") {
        let pairs = Vec::from_iter(members.iter().filter_map(|&(_, member)| pair(member)));
        members.extend(pairs);
    }
    for end in [path.len()].into_iter().chain(path.rmatch_indices(':').map(|(at, _)| at)) {
        let name = FieldName::new(&path[..end]);
        let matching = Vec::from_iter(members.iter().filter(|(key, _)| name.matches(key)));
        let Some(member) = name.choose(&matching, |member| &member.0)? else { continue };
        let found = match path.get(end + 1..) {
            Some(rest) => find(member.1, rest)?,
            None => Some(member.1),
        };
        if found.is_some() {
            return Ok(found);
        }
    }
    Ok(None)
}

fn pair(json: &[u8]) -> Option<Member<'_>> {
    let members = members(json);
    let get = |name| members.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|it| it.1);
    let key = serde_json::from_slice(get("key").or_else(|| get("name"))?).ok()?;
    Some((key, get("value")?))
}
