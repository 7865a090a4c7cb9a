//! Suggests the `select` line for a document whose records lie under a key.

use super::id_field::IdField;
use super::json_lookup::{Member, find, members};

/// How many keys deep to look for records.
const MAX_DEPTH: usize = 4;

/// Each managed instance by its address, without the attributes that the state marks as sensitive.
const TERRAFORM: &str = r#".resources[] | select(.mode == "managed") as $r | .instances[] | select(.deposed // false | not) | [(.sensitive_attributes // [])[][0].value] as $secret | {ID: (([$r.module // empty, $r.type, $r.name] | join(".")) + (if has("index_key") then "[\(.index_key | tojson)]" else "" end)), type: $r.type, attributes: (.attributes | with_entries(select(.key | IN($secret[]) | not)))}"#;

/// Each host of any group, with its groups and its variables other than passwords.
const ANSIBLE: &str = r#". as $all | def hosts: (.hosts // [])[], ($all[(.children // [])[]] | hosts); [keys[] as $group | .[$group] | hosts | {host: ., $group}] | group_by(.host)[] | .[0].host as $host | ($all._meta.hostvars[$host] // {} | with_entries(select(.key | test("^ansible_.*pass") | not))) + {ID: $host, groups: (map(.group) | unique)}"#;

/// An expression that may give the records.
struct Candidate<'a> {
    expression: String,
    /// Its first record, if it has one.
    record: Option<&'a [u8]>,
    has_id: bool,
    size: usize,
}

/// `json` is the start of an object that is not a record.
pub(super) fn suggest(json: &[u8], id_field: &IdField) -> Option<String> {
    let (top, id) = (members(json), id_field.first.name());
    let has = |name: &str| top.iter().any(|(key, _)| key == name);
    let with_id = |recipe: &str| recipe.replace("{ID:", &format!("{{{}:", jq_key(id)));
    let (expression, record) = if has("terraform_version") {
        (with_id(TERRAFORM), None)
    } else if has("_meta") && matches!(find(json, "_meta:hostvars"), Ok(Some(_))) {
        (with_id(ANSIBLE), None)
    } else {
        let mut candidates = Vec::new();
        collect(&top, "", id, MAX_DEPTH, &mut candidates);
        // Deeper records are rarely the ones meant, but EC2 groups its instances.
        let rank = |it: &Candidate<'_>| {
            (it.expression == ".Reservations[].Instances[]", it.has_id, it.size)
        };
        let best = candidates.into_iter().rev().max_by_key(rank)?;
        if !best.has_id && has("name") {
            return None;
        }
        (best.expression, best.record.filter(|_| !best.has_id))
    };
    let id_line = record.and_then(suggest_id).map(|id| format!(" and `id_field: {id}`"));
    Some(format!(
        "if its records lie under a key, add `select: '{}'`{}",
        expression.replace('\'', "''"),
        id_line.unwrap_or_default()
    ))
}

fn collect<'a>(
    object: &[Member<'a>],
    path: &str,
    id: &str,
    depth: usize,
    candidates: &mut Vec<Candidate<'a>>,
) {
    let is_object = |json: &[u8]| json.starts_with(b"{");
    let has_id = |record: &[u8]| matches!(find(record, id), Ok(Some(_)));
    let is_inside_list = path.contains("[]");
    if let [first, others @ ..] = object
        && !is_inside_list
        && object.iter().all(|(_, value)| is_object(value) || *value == b"null")
        && (!others.is_empty()
            || !members(first.1).iter().any(|it| matches!(it.1.first(), Some(b'{' | b'['))))
    {
        let start = if path.is_empty() { String::new() } else { format!("{path} | ") };
        let expression = format!("{start}to_entries[] | .value + {{{}: .key}}", jq_key(id));
        let size = object.iter().map(|(_, value)| value.len()).sum();
        candidates.push(Candidate { expression, record: None, has_id: false, size });
    }
    for (key, value) in object.iter().filter(|_| depth > 0) {
        let (path, inner) = (format!("{path}.{}", jq_key(key)), members(value));
        let record = inner.first().map(|member| member.1);
        if is_object(value) {
            if !is_inside_list {
                collect(&inner, &path, id, depth - 1, candidates);
            }
        } else if value.starts_with(b"[") && record.is_none_or(is_object) {
            let (expression, has_id) = (path + "[]", record.is_some_and(has_id));
            let nested = members(record.filter(|_| !has_id).unwrap_or_default());
            collect(&nested, &expression, id, depth - 1, candidates);
            candidates.push(Candidate { expression, record, has_id, size: value.len() });
        }
    }
}

fn suggest_id(record: &[u8]) -> Option<String> {
    let usual = ["InstanceId", "id", "name", "metadata:uid", "metadata:name", "uuid", "hostname"];
    let found = usual.into_iter().find(|path| matches!(find(record, path), Ok(Some(_))));
    found.map(str::to_owned)
}

/// A key as jq needs it after a dot, or in an object.
fn jq_key(key: &str) -> String {
    let is_plain = key.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if is_plain { key.to_owned() } else { serde_json::Value::from(key).to_string() }
}
