//! How a minion is told which values of its pillar gpg decrypted: by their places in its JSON. So it
//! learns of no value that a later file has replaced, nor of another minion's.

use std::collections::BTreeSet;

use brine_wire::pillar::Span;
use brine_wire::value::Value;

/// The first place of each secret that the JSON has.
pub(super) fn spans(json: &str, secrets: &BTreeSet<String>) -> Vec<Span> {
    let span = |secret: &String| {
        let quoted = Value::from(secret.as_str()).to_string();
        let escaped = &quoted.as_bytes()[1..quoted.len() - 1];
        let start = memchr::memmem::find(json.as_bytes(), escaped)?;
        Some((start as u32, (start + escaped.len()) as u32))
    };
    secrets.iter().filter_map(span).collect()
}

/// The secrets at these places of a pillar's JSON.
pub fn secrets_at(json: &[u8], spans: &[Span]) -> Vec<String> {
    let secret = |&(start, end): &Span| {
        let escaped = json.get(start as usize..end as usize)?;
        serde_json::from_slice(&[b"\"", escaped, b"\""].concat()).ok()
    };
    spans.iter().filter_map(secret).collect()
}
