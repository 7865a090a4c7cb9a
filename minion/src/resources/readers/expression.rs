//! A jq expression from the settings. A plain path is recognised, so that it can be streamed.

#[derive(Debug, Clone)]
pub(crate) struct Expression {
    pub(crate) text: String,
    /// Its steps, if it is a plain path.
    pub(super) path: Option<Vec<Step>>,
}

#[derive(Debug, Clone)]
pub(super) struct Step {
    /// `None` stands for `[]`.
    pub(super) key: Option<String>,
    /// Whether a `?` follows this step or a later one.
    pub(super) is_optional: bool,
}

impl Expression {
    pub(crate) fn new(text: &str) -> Self {
        // Ansible's variables need the converter, which unwraps `__ansible_unsafe`.
        let is_ansible =
            |steps: &[Step]| steps.first().is_some_and(|it| it.key.as_deref() == Some("_meta"));
        Self { text: text.to_owned(), path: parse_path(text).filter(|steps| !is_ansible(steps)) }
    }
}

/// Parses `.key`, `."key"`, `.["key"]` and `[]`, each with an optional `?`, joined directly or by `|`.
fn parse_path(text: &str) -> Option<Vec<Step>> {
    let (mut steps, mut rest) = (Vec::<Step>::new(), text.trim());
    if rest == "." {
        return Some(steps);
    }
    rest.starts_with('.').then_some(())?;
    while !rest.is_empty() {
        if let Some(piped) = rest.trim_start().strip_prefix('|') {
            rest = Some(piped.trim_start()).filter(|rest| rest.starts_with('.'))?;
        }
        let dotted = rest.strip_prefix('.');
        let key;
        (key, rest) = match dotted.unwrap_or(rest).strip_prefix('[') {
            Some(inner) if inner.starts_with(']') => (None, &inner[1..]),
            Some(inner) => {
                let (key, after) = split_string(inner)?;
                (Some(key), after.strip_prefix(']')?)
            }
            None => {
                let (key, after) = split_string(dotted?).or_else(|| split_name(dotted?))?;
                (Some(key), after)
            }
        };
        steps.push(Step { key, is_optional: false });
        if let Some(after) = rest.strip_prefix('?') {
            steps.iter_mut().for_each(|step| step.is_optional = true);
            rest = after;
        }
    }
    Some(steps)
}

fn split_string(text: &str) -> Option<(String, &str)> {
    text.starts_with('"').then_some(())?;
    let mut strings = serde_json::Deserializer::from_str(text).into_iter::<String>();
    Some((strings.next()?.ok()?, &text[strings.byte_offset()..]))
}

fn split_name(text: &str) -> Option<(String, &str)> {
    let end = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len());
    let is_name = end > 0 && !text.starts_with(|c: char| c.is_ascii_digit());
    is_name.then(|| (text[..end].to_owned(), &text[end..]))
}
