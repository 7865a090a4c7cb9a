//! The patterns for functions, arguments and users. Each covers a whole text.

use brine_matchers::{Budget, Pattern};

/// The ways in which people write "every function".
const EVERYTHING: &[&str] = &[".*", "^.*", ".*$", "^.*$", ".+", r".*\..*"];

/// A Python regex that must match to the end of the text.
#[derive(Debug, Clone)]
pub(crate) struct WholeRegex(Pattern);

impl WholeRegex {
    pub(crate) fn new(text: &str, budget: &mut Budget) -> Result<Self, String> {
        let explain = |why: String| format!("this regex cannot be used: {why}");
        // Compiled alone first, so that `a)|(b` cannot escape from the group.
        Pattern::python_regex_within(text, &mut budget.clone()).map_err(explain)?;
        let (flags, rest) = text.split_at(flags_length(text));
        let whole = Pattern::python_regex_within(&format!(r"{flags}(?:{rest})\Z"), budget);
        whole.map(Self).map_err(explain)
    }

    /// A regex that backtracks too much admits nothing.
    pub(crate) fn matches(&self, text: &str) -> bool {
        self.0.matches(text).unwrap_or(false)
    }
}

/// The length of a leading group such as `(?i)`, which Python allows only at the start.
fn flags_length(text: &str) -> usize {
    let flags = text.strip_prefix("(?").and_then(|rest| rest.split_once(')'));
    match flags {
        Some((flags, _)) if flags.chars().all(|c| c.is_ascii_alphabetic()) => flags.len() + 3,
        _ => 0,
    }
}

#[derive(Debug, Clone)]
pub(crate) enum FunctionPattern {
    Everything,
    Literal(String),
    Regex(WholeRegex),
}

impl FunctionPattern {
    /// `has_module` says whether the pattern is for `module.function`, and not `function` alone.
    pub(crate) fn new(text: &str, has_module: bool, budget: &mut Budget) -> Result<Self, String> {
        let is_word = |text: &str| {
            !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        match text {
            _ if EVERYTHING.contains(&text) => Ok(Self::Everything),
            "" => Err("a function's pattern cannot be empty".into()),
            _ if text.starts_with('*') => {
                Err("a function's pattern is a regex, so write `.*` and not `*`".into())
            }
            // A command line's list that is not valid YAML arrives as one text.
            _ if text.contains('@') || (text.contains(',') && !text.contains(['{', '^'])) => {
                Err("this is one pattern, which matches no function; write a list, and quote \
                     each rule, as in ['test.*', '@jobs']"
                    .into())
            }
            _ if has_module && is_word(text) => {
                Err(format!("`{text}` is no function; for those of a module write `{text}.*`"))
            }
            _ if text.splitn(1 + usize::from(has_module), '.').all(is_word) => {
                Ok(Self::Literal(text.into()))
            }
            _ => WholeRegex::new(&as_intended(text, has_module), budget).map(Self::Regex),
        }
    }

    pub(crate) fn matches(&self, name: &str) -> bool {
        match self {
            Self::Everything => true,
            Self::Literal(literal) => literal == name,
            // A name with a comma could be taken for several functions.
            Self::Regex(regex) => !name.contains(',') && regex.matches(name),
        }
    }
}

/// Rewrites the two things that people write as in a glob. The dot after a module's name becomes a
/// literal dot, so that `sys.*` does not admit `system.reboot`. A `*` that ends a name becomes
/// `.*`, so that `pkg.list_*` admits `pkg.list_pkgs`. Neither admits more than Salt does, and a
/// lookaround is left as it is, since narrowing a negative one would.
fn as_intended(text: &str, has_module: bool) -> String {
    struct Group {
        is_lookaround: bool,
        is_flags: bool,
        wanted_dot: bool,
    }
    let (mut out, mut groups) = (String::new(), Vec::<Group>::new());
    let (mut wants_dot, mut after_name, mut after_letter) = (has_module, false, false);
    let mut rest = text;
    while let Some(c) = rest.chars().next() {
        let (token, after) = rest.split_at(token_length(rest, c));
        let is_rewritten = !groups.iter().any(|group| group.is_lookaround);
        let is_letter = c.is_alphanumeric() || c == '_';
        let mut ends_name = is_letter;
        match token {
            "." if is_rewritten && wants_dot && after_name => {
                out.push_str(if after.starts_with(['*', '+']) { r"\." } else { r"\" });
                wants_dot = false;
            }
            "*" if is_rewritten && after_letter && matches!(after, "" | "$") => out.push('.'),
            r"\." | "[.]" => wants_dot = false,
            "(" => groups.push(Group {
                is_lookaround: ["?=", "?!", "?<"].iter().any(|it| after.starts_with(it)),
                is_flags: flags_length(rest) > 0,
                wanted_dot: wants_dot,
            }),
            "|" => wants_dot = groups.last().map_or(has_module, |group| group.wanted_dot),
            ")" => match groups.pop() {
                Some(group) if group.is_lookaround || group.is_flags => {
                    wants_dot = group.wanted_dot;
                }
                _ => ends_name = true,
            },
            "?" => ends_name = after_name,
            _ => {}
        }
        out.push_str(token);
        (rest, after_name, after_letter) = (after, ends_name, is_letter);
    }
    out
}

/// The length of the escape, class or single character that starts `text`.
fn token_length(text: &str, first: char) -> usize {
    let mut rest = text.char_indices().skip(1);
    match first {
        '\\' => 1 + rest.next().map_or(0, |(_, c)| c.len_utf8()),
        '[' => {
            let first_member = if text.starts_with("[^") { 2 } else { 1 };
            while let Some((at, c)) = rest.next() {
                match c {
                    '\\' => _ = rest.next(),
                    ']' if at > first_member => return at + 1,
                    _ => {}
                }
            }
            text.len()
        }
        _ => first.len_utf8(),
    }
}

/// A user's name, a glob, or a regex. Salt tries each text as both, and so the rules of `john.doe`
/// go to `john-doe` too, and those of `admin_*` to `admin`.
#[derive(Debug, Clone)]
pub(crate) enum UserPattern {
    Glob(Pattern),
    Regex(WholeRegex),
}

impl UserPattern {
    pub(crate) fn new(text: &str) -> Result<Self, String> {
        const SIGNS: &[&str] = &[".*", ".+", "]+", "(", "|", "^", "{", r"\.", r"\w+", r"\d+"];
        match SIGNS.iter().any(|sign| text.contains(sign)) {
            true => WholeRegex::new(text, &mut Budget::default()).map(Self::Regex),
            false => Ok(Self::Glob(Pattern::glob(text))),
        }
    }

    pub(crate) fn matches(&self, name: &str) -> bool {
        match self {
            Self::Glob(glob) => glob.matches(name).unwrap_or(false),
            Self::Regex(regex) => regex.matches(name),
        }
    }
}

/// An entry of `publisher_acl_blacklist`. As in Salt it is both a glob and a regex, which can only
/// refuse more.
#[derive(Debug, Clone)]
pub(crate) struct BarredPattern(Pattern, Option<WholeRegex>);

impl BarredPattern {
    pub(crate) fn new(text: &str) -> Result<Self, String> {
        let regex = match WholeRegex::new(text, &mut Budget::default()) {
            Err(why) if text.contains(['(', ')', '\\']) => return Err(why),
            regex => regex.ok(),
        };
        Ok(Self(Pattern::glob(text), regex))
    }

    pub(crate) fn matches(&self, name: &str) -> bool {
        let mut patterns = [&self.0].into_iter().chain(self.1.as_ref().map(|regex| &regex.0));
        patterns.any(|pattern| pattern.matches(name).unwrap_or(true))
    }
}
