//! The values that gpg has decrypted for this minion, which are masked in everything it sends.
//!
//! They stay in memory for the life of the process. A value that was removed from the pillar is
//! still in the file that a later run replaces, and so appears in that diff.

mod escaped;
mod masker;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use brine_wire::Call;
use brine_wire::value::Value;

use crate::locked::Locked;
use masker::Masker;

/// The placeholder for a hidden value.
pub const MASK: &str = "**********";

static KNOWN: Mutex<KnownSecrets> =
    Mutex::new(KnownSecrets { secrets: BTreeSet::new(), masker: None });

struct KnownSecrets {
    secrets: BTreeSet<String>,
    /// Built on first use.
    masker: Option<Arc<Masker>>,
}

/// Registers secrets for masking. Call this before anything can use the values.
pub fn register(secrets: impl IntoIterator<Item = String>) {
    let mut known = KNOWN.locked();
    let before = known.secrets.len();
    known.secrets.extend(secrets);
    if known.secrets.len() > before {
        known.masker = None;
    }
}

/// The known secrets that a value contains as they are.
pub fn within(value: &Value) -> Vec<String> {
    let known = KNOWN.locked().secrets.clone();
    let json = if known.is_empty() { String::new() } else { value.to_string() };
    let is_in = |secret: &String| {
        let quoted = Value::from(secret.as_str()).to_string();
        json.contains(&quoted[1..quoted.len() - 1])
    };
    known.into_iter().filter(is_in).collect()
}

/// Masks the secrets in a value. Returns whether it contained any.
pub fn mask(value: &mut Value) -> bool {
    masker().is_some_and(|masker| masker.mask_value(value))
}

pub fn mask_text(text: &mut String) {
    masker().inspect(|masker| _ = masker.mask_text(text));
}

/// Like [`mask_text`], but leaves a secret inside a longer word. Returns whether anything was
/// masked.
pub fn mask_words(text: &mut String) -> bool {
    masker().is_some_and(|masker| masker.mask_words(text))
}

pub fn mask_call(call: &mut Call) {
    for argument in call.args.iter_mut().chain(call.kwargs.iter_mut().map(|(_, value)| value)) {
        if mask(&mut argument.value) {
            argument.typed = None;
        }
    }
}

/// Masks the old values that a diff replaces with secrets. They are probably earlier secrets, which
/// this process may never have seen. [`mask`] handles the new values.
pub fn mask_replaced(diff: String) -> String {
    match masker() {
        Some(masker) => masker.mask_replaced_lines(&diff),
        None => diff,
    }
}

fn masker() -> Option<Arc<Masker>> {
    let KnownSecrets { secrets, masker } = &mut *KNOWN.locked();
    let make = || Arc::new(Masker::new(secrets.iter().map(String::as_str)));
    (!secrets.is_empty()).then(|| masker.get_or_insert_with(make).clone())
}
