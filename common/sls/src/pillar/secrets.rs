//! Tells a minion which pillar values gpg decrypted, as positions in the pillar's JSON. Positions
//! cannot leak a value that a later file replaced, or another minion's.

use std::collections::BTreeSet;

use brine_wire::minion::pillar::Span;
use brine_wire::value::Value;

/// The first position of each secret that occurs in the JSON.
pub(super) fn spans(json: &str, secrets: &BTreeSet<String>) -> Vec<Span> {
    let span = |secret: &String| {
        let quoted = Value::from(secret.as_str()).to_string();
        let escaped = &quoted.as_bytes()[1..quoted.len() - 1];
        let start = memchr::memmem::find(json.as_bytes(), escaped)?;
        Some((start as u32, (start + escaped.len()) as u32))
    };
    secrets.iter().filter_map(span).collect()
}

/// Extracts the secrets at these positions of a pillar's JSON.
pub fn secrets_at(json: &[u8], spans: &[Span]) -> Vec<String> {
    let secret = |&(start, end): &Span| {
        let escaped = json.get(start as usize..end as usize)?;
        serde_json::from_slice(&[b"\"", escaped, b"\""].concat()).ok()
    };
    spans.iter().filter_map(secret).collect()
}
