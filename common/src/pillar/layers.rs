//! A pillar as the data of its files, which a whole fleet shares. Only a top key that several files
//! have is copied to merge them.

use std::borrow::Cow;
use std::sync::Arc;

use brine_wire::value::{Key, Map, Value};
use indexmap::IndexMap;

/// For each environment of each source, the files that were selected. Each is a map, or null.
#[derive(Default)]
pub(super) struct Layers(pub(super) Vec<Vec<Arc<Value>>>);

type Merged<'a> = IndexMap<&'a Key, Cow<'a, Value>>;

impl Layers {
    /// The files of an environment are merged with each other before it is laid over the earlier.
    pub(super) fn merged(&self) -> Merged<'_> {
        let mut all = Merged::new();
        for files in &self.0 {
            let mut own = Merged::new();
            for (key, value) in files.iter().filter_map(|data| data.as_object()).flatten() {
                lay(&mut own, key, Cow::Borrowed(value));
            }
            own.into_iter().for_each(|(key, value)| lay(&mut all, key, value));
        }
        all
    }

    pub(super) fn to_map(&self) -> Map {
        self.merged().into_iter().map(|(key, value)| (key, value.into_owned())).collect()
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.0.iter().flatten().any(|data| data.get(key).is_some())
    }
}

/// Lays `over` on `base`. Maps are merged at every depth, and all else is replaced.
pub(super) fn merge(base: &mut Map, over: &Map) {
    for (key, new) in over {
        match (base.get_mut(key), new) {
            (Some(Value::Object(old)), Value::Object(new)) => merge(old, new),
            (Some(old), _) => *old = new.clone(),
            (None, _) => _ = base.insert(key.clone(), new.clone()),
        }
    }
}

fn lay<'a>(base: &mut Merged<'a>, key: &'a Key, new: Cow<'a, Value>) {
    if let Value::Object(new) = &*new
        && let Some(old) = base.get_mut(key).filter(|old| old.is_object())
        && let Value::Object(old) = old.to_mut()
    {
        return merge(old, new);
    }
    base.insert(key, new);
}

#[cfg(test)]
mod tests {
    use brine_wire::value::json;

    use super::*;

    #[test]
    fn what_one_file_replaces_in_its_environment_is_still_merged_with_an_earlier_one() {
        let base = [json!({"a": {"x": 1}, "b": 1})].map(Arc::new);
        let later = [json!({"a": 1}), json!(null), json!({"b": {}, "a": {"y": 2}})].map(Arc::new);
        let merged = Layers(vec![base.to_vec(), later.to_vec()]).to_map();
        assert_eq!(Value::from(merged).to_string(), r#"{"a":{"x":1,"y":2},"b":{}}"#);
    }
}
