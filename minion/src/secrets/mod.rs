//! The values that gpg has decrypted for this minion, and their masking in all that it sends.
//!
//! They are kept in memory for as long as the process runs. A value that has left the pillar is still
//! in the file that a later run replaces, and so in its diff.

mod escaped;
mod masker;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use brine_common::locked::Locked;
use brine_wire::Call;
use brine_wire::value::Value;
use masker::Masker;

static KNOWN: Mutex<Known> = Mutex::new(Known { secrets: BTreeSet::new(), masker: None });

struct Known {
    secrets: BTreeSet<String>,
    /// Made when it is first needed.
    masker: Option<Arc<Masker>>,
}

/// Call it before anything can use the values.
pub(crate) fn learn(secrets: impl IntoIterator<Item = String>) {
    let mut known = KNOWN.locked();
    let before = known.secrets.len();
    known.secrets.extend(secrets);
    if known.secrets.len() > before {
        known.masker = None;
    }
}

/// Returns whether it held a secret.
pub(crate) fn mask(value: &mut Value) -> bool {
    masker().is_some_and(|masker| masker.value(value))
}

pub(crate) fn mask_text(text: &mut String) {
    masker().inspect(|masker| _ = masker.text(text));
}

/// As [`mask_text`], but a secret within a longer word stays. Returns whether it held one.
pub(crate) fn mask_words(text: &mut String) -> bool {
    masker().is_some_and(|masker| masker.words(text))
}

pub(crate) fn mask_call(call: &mut Call) {
    for argument in call.args.iter_mut().chain(call.kwargs.iter_mut().map(|(_, value)| value)) {
        if mask(&mut argument.value) {
            argument.typed = None;
        }
    }
}

/// Hides the values that a diff replaces with secrets. They are likely the secrets of earlier days,
/// which this process may never have known. The new ones are left to [`mask`].
pub(crate) fn mask_replaced(diff: String) -> String {
    match masker() {
        Some(masker) => masker.replaced_lines(&diff),
        None => diff,
    }
}

fn masker() -> Option<Arc<Masker>> {
    let Known { secrets, masker } = &mut *KNOWN.locked();
    let make = || Arc::new(Masker::new(secrets.iter().map(String::as_str)));
    (!secrets.is_empty()).then(|| masker.get_or_insert_with(make).clone())
}
