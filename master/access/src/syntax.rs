//! Parses a list of rules in Salt's syntax. What Salt would skip in silence is an error.

use brine_matchers::Budget;
use brine_runtime::yaml::{Content, MapEntry, Node, Position};
use brine_wire::value::Value;

use crate::arguments::{ArgumentLimits, ValueLimit};
use crate::patterns::{FunctionPattern, WholeRegex};
use crate::rule::{FunctionRule, Kind, Rule, Subject};

/// Each request is matched against the patterns, and users write the `perms` of their tokens.
const MAX_PATTERNS: usize = 1000;
const MAX_PATTERN_BYTES: usize = 1000;

#[derive(Debug)]
pub(crate) struct SyntaxError {
    pub(crate) at: Position,
    pub(crate) problem: String,
}

pub(crate) type Parsed<T> = Result<T, SyntaxError>;

pub(crate) fn error(node: &Node, problem: impl Into<String>) -> SyntaxError {
    SyntaxError { at: node.at, problem: problem.into() }
}

/// The entries of a map. Null has none.
pub(crate) fn entries<'a>(node: &'a Node, expected: &str) -> Parsed<&'a [MapEntry]> {
    match &node.content {
        Content::Map(entries) => Ok(entries.as_slice()),
        _ if node.is_null() => Ok(&[]),
        _ => Err(error(node, format!("expected {expected}"))),
    }
}

/// The members of a list. Null has none, and anything else stands for a list of one.
pub(crate) fn members(node: &Node) -> &[Node] {
    match &node.content {
        Content::List(members) => members.as_slice(),
        _ if node.is_null() => &[],
        _ => std::slice::from_ref(node),
    }
}

/// A scalar as it was written, so that the user `007` and the host `no` keep their names.
pub(crate) fn text(node: &Node) -> Parsed<&str> {
    let text = match &node.content {
        Content::Scalar(value) => value.as_str().or(node.written.as_deref()),
        _ => None,
    };
    text.filter(|text| !text.is_empty()).ok_or_else(|| error(node, "expected a name or a pattern"))
}

/// `source` describes where a rule is.
pub(crate) fn rules(
    list: &Node,
    budget: Budget,
    source: &dyn Fn(Position) -> String,
) -> Parsed<Vec<Rule>> {
    let mut parser = Parser { patterns: 0, budget };
    let mut rules = Vec::new();
    for node in members(list) {
        let spent = parser.budget.spent();
        let (subject, functions) = parser.rule(node)?;
        let (text, compiled_bytes) = (node.to_value(), parser.budget.spent() - spent);
        rules.push(Rule { text, source: source(node.at), subject, functions, compiled_bytes });
    }
    Ok(rules)
}

struct Parser {
    patterns: usize,
    budget: Budget,
}

impl Parser {
    fn rule(&mut self, node: &Node) -> Parsed<(Subject, Vec<FunctionRule>)> {
        if let Content::Scalar(_) = node.content {
            if !text(node)?.starts_with('@') {
                return Ok((Subject::AllHosts, vec![self.function(node, true)?]));
            }
            let every = FunctionRule { name: FunctionPattern::Everything, limits: None };
            return Ok((self.subject(node)?, vec![every]));
        }
        let entry = only_entry(node, "a function, `@MODULE`, or `TARGET: [FUNCTION, ...]`")?;
        if let Content::Map(inner) = &entry.value.content
            && inner.iter().any(|it| matches!(it.name.as_str(), "args" | "kwargs"))
        {
            let advice =
                "a function with limits goes under a target: `'*': [FUNCTION: {args: ...}]`";
            return Err(error(&entry.key, advice));
        }
        let subject = self.subject(&entry.key)?;
        let has_module = !matches!(subject, Subject::Module(_));
        if entry.value.is_null() {
            return Err(error(&entry.key, "expected a list of functions, indented below this"));
        }
        let functions = members(&entry.value).iter().map(|it| self.function(it, has_module));
        Ok((subject, functions.collect::<Parsed<_>>()?))
    }

    fn subject(&mut self, node: &Node) -> Parsed<Subject> {
        self.count(node)?;
        let text = text(node)?;
        let is_name = |name: &str| {
            !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        match text.strip_prefix('@') {
            Some("runner" | "runners") => Ok(Subject::Every(Kind::Runner)),
            Some("wheel" | "wheels") => Ok(Subject::Every(Kind::Wheel)),
            Some(module) if is_name(module) => Ok(Subject::Module(module.into())),
            Some(_) => Err(error(
                node,
                "expected a module after `@`; for one function write `'@MODULE': [FUNCTION]`",
            )),
            None if text == "*" => Ok(Subject::AllHosts),
            None if text.starts_with("ldap(") => {
                Err(error(node, "a target cannot be an LDAP search; use a nodegroup"))
            }
            None => Ok(Subject::Hosts(text.into())),
        }
    }

    fn function(&mut self, node: &Node, has_module: bool) -> Parsed<FunctionRule> {
        let (name, limits) = match node.content {
            Content::Scalar(_) => (node, None),
            _ => {
                let entry =
                    only_entry(node, "a function, or `FUNCTION: {args: ..., kwargs: ...}`")?;
                if members(&entry.value).is_empty() {
                    return Err(error(&entry.key, "expected `args` or `kwargs` below this"));
                }
                let limits = members(&entry.value).iter().map(|it| self.limits(it));
                (&entry.key, Some(limits.collect::<Parsed<Vec<_>>>()?))
            }
        };
        let pattern = self.pattern(name)?;
        if pattern.starts_with('@') {
            return Err(error(name, "`@MODULE` is a rule of its own, and cannot be below another"));
        }
        let name = FunctionPattern::new(pattern, has_module, &mut self.budget)
            .map_err(|why| error(name, why))?;
        Ok(FunctionRule { name, limits })
    }

    fn limits(&mut self, node: &Node) -> Parsed<ArgumentLimits> {
        self.count(node)?;
        let mut limits = ArgumentLimits::default();
        for entry in entries(node, "`args` or `kwargs`")? {
            match entry.name.as_str() {
                "args" => {
                    for member in members(&entry.value) {
                        limits.args.push(self.value(member)?);
                    }
                }
                "kwargs" => {
                    for keyword in entries(&entry.value, "`NAME: PATTERN`")? {
                        let name = text(&keyword.key)?;
                        if limits.kwargs.iter().any(|(earlier, _)| earlier == name) {
                            return Err(error(&keyword.key, "this keyword is listed twice"));
                        }
                        limits.kwargs.push((name.into(), self.value(&keyword.value)?));
                    }
                }
                _ => return Err(error(&entry.key, "expected `args` or `kwargs`")),
            }
        }
        Ok(limits)
    }

    fn value(&mut self, node: &Node) -> Parsed<ValueLimit> {
        match &node.content {
            // As in Salt, where an empty regex matches every text.
            Content::Scalar(Value::String(text)) if text.is_empty() => {
                self.count(node).map(|()| ValueLimit::Any)
            }
            Content::Scalar(Value::String(_)) => {
                let regex = WholeRegex::new(self.pattern(node)?, &mut self.budget);
                regex.map(ValueLimit::Regex).map_err(|why| error(node, why))
            }
            Content::Scalar(Value::Null) => self.count(node).map(|()| ValueLimit::Any),
            Content::Scalar(value) => self.count(node).map(|()| ValueLimit::Equal(value.clone())),
            _ => Err(error(node, "expected a regex, a number, a boolean, or null for any value")),
        }
    }

    fn pattern<'a>(&mut self, node: &'a Node) -> Parsed<&'a str> {
        self.count(node)?;
        match text(node)? {
            text if text.len() <= MAX_PATTERN_BYTES => Ok(text),
            _ => Err(error(node, format!("a pattern can have at most {MAX_PATTERN_BYTES} bytes"))),
        }
    }

    fn count(&mut self, node: &Node) -> Parsed<()> {
        self.patterns += 1;
        match self.patterns <= MAX_PATTERNS {
            true => Ok(()),
            false => Err(error(node, format!("a list can have at most {MAX_PATTERNS} patterns"))),
        }
    }
}

fn only_entry<'a>(node: &'a Node, expected: &str) -> Parsed<&'a MapEntry> {
    match entries(node, expected)? {
        [entry] => Ok(entry),
        [_, second, ..] => Err(error(
            &second.key,
            "this is a second key in one rule; start it with `-`, or indent it",
        )),
        [] => Err(error(node, format!("expected {expected}"))),
    }
}
