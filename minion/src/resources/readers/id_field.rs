//! The `id_field` setting: which fields of a record make its id.

use super::error::quoted;

/// One or more fields, whose values are joined by `/`.
#[derive(Debug, Clone)]
pub(crate) struct IdField {
    pub(super) first: FieldName,
    pub(super) others: Vec<FieldName>,
    /// Whether a single top-level field is also kept as a grain. Any others always are.
    pub(crate) is_kept: bool,
    /// Whether the source names no `id_field`.
    pub(super) is_default: bool,
}

impl Default for IdField {
    fn default() -> Self {
        Self { is_default: true, ..Self::new("id") }
    }
}

impl IdField {
    pub(crate) fn new(name: &str) -> Self {
        Self { first: FieldName::new(name), others: Vec::new(), is_kept: false, is_default: false }
    }

    /// `None` if there are no names, or one is empty.
    pub(crate) fn joined(names: &[String]) -> Option<Self> {
        let (first, others) = names.split_first()?;
        let others = others.iter().map(|name| FieldName::new(name.trim())).collect();
        let field = Self { others, ..Self::new(first.trim()) };
        names.iter().all(|name| !name.trim().is_empty()).then_some(field)
    }

    pub(super) fn parts(&self) -> impl Iterator<Item = &FieldName> {
        [&self.first].into_iter().chain(&self.others)
    }

    /// Joins the value of each part, none of which may be empty.
    pub(super) fn join(&self, values: &[impl AsRef<str>]) -> Result<String, String> {
        let values = Vec::from_iter(values.iter().map(AsRef::<str>::as_ref));
        match self.parts().zip(&values).find(|(_, value)| value.is_empty()) {
            Some((part, _)) => {
                Err(format!("{} is empty, and the id needs it", quoted(part.name())))
            }
            None => Ok(values.join("/")),
        }
    }
}

/// The name of a field, or a path such as `metadata:name`.
#[derive(Debug, Clone)]
pub(super) struct FieldName {
    name: String,
    /// The lowercased name. `None` for an ASCII name, which is compared directly.
    folded: Option<String>,
}

impl FieldName {
    pub(super) fn new(name: &str) -> Self {
        Self { name: name.to_owned(), folded: (!name.is_ascii()).then(|| name.to_lowercase()) }
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    /// Whether `field` is this name in any letter case.
    pub(super) fn matches(&self, field: &str) -> bool {
        match &self.folded {
            None => field.eq_ignore_ascii_case(&self.name),
            Some(folded) => field.to_lowercase() == *folded,
        }
    }

    /// Chooses among the matching fields: the one with the exact case, or else the only one.
    pub(super) fn choose<'a, T>(
        &self,
        matching: &'a [T],
        name: impl Fn(&'a T) -> &'a str,
    ) -> Result<Option<&'a T>, String> {
        let mut exact = matching.iter().filter(|&field| name(field) == self.name);
        match (exact.next(), exact.next(), matching) {
            (Some(_), Some(_), _) => Err(format!("the key {} is given twice", quoted(&self.name))),
            (Some(field), None, _) => Ok(Some(field)),
            (None, _, [one, other, ..]) => Err(format!(
                "both {} and {} could be the id; set id_field to one of them exactly",
                quoted(name(one)),
                quoted(name(other))
            )),
            (None, _, _) => Ok(matching.first()),
        }
    }
}
