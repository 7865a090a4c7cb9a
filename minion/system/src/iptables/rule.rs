//! Builds the words of a rule from the arguments of a state.

use std::fmt;

use anyhow::{Context, Result, ensure};
use brine_runtime::python;
use brine_wire::value::{Map, Value};
use serde::Deserialize;

use crate::check_characters;
use crate::command::split_words;
use crate::line_file::check_line;

/// The options of targets. iptables knows them only after `--jump`.
const TARGET_OPTIONS: &str = "add-set addr and-mark and-mask and-tos checksum-fill \
    clamp-mss-to-pmtu clustermac ctevents ctmask del-set delude dst-pfx ecn-tcp-remove exist \
    expevents gateway hash-init hashmode helper honeypot label local-node map-set mask mss new \
    nfmask nodst notrack on-ip on-port or-mark or-mask or-tos persistent prefix random \
    random-fully reject-with reset restore restore-mark reuse sack-perm save-mark selctx shift \
    src-pfx static strip-options tarpit timeout timestamp tname to total-nodes tproxy-mark ttl \
    ttl-dec ttl-inc ttl-set type wscale xor-mark xor-tos zone zone-orig zone-reply rateest-ewmalog \
    rateest-interval rateest-name hl-dec hl-inc hl-set";

/// So are all options that begin with one of these.
const TARGET_PREFIXES: [&str; 8] =
    ["hmark-", "led-", "log-", "nflog-", "queue-", "set-", "to-", "ulog-"];

/// The part of a command line that follows the chain. As an argument it is split like one.
#[derive(Default, Deserialize)]
#[serde(try_from = "String")]
pub struct Rule(pub(super) Vec<String>);

impl TryFrom<String> for Rule {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let words = split_words(&text)?;
        words.iter().try_for_each(|word| check_line(word)).map(|()| Self(words))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quoted = |(index, word): (usize, &String)| {
            let is_comment = index > 0 && self.0[index - 1] == "--comment";
            match is_comment || word.is_empty() || word.contains([' ', '\t', '"', '\'', '\\']) {
                true => format!("\"{}\"", word.replace('\\', r"\\").replace('"', "\\\"")),
                false => word.clone(),
            }
        };
        f.write_str(&Vec::from_iter(self.0.iter().enumerate().map(quoted)).join(" "))
    }
}

impl Rule {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Each argument is an option of iptables, or one of Salt's names for one. They are put in an
    /// order in which every match and target comes before its own options.
    pub fn build(arguments: Map) -> Result<Self> {
        let mut builder = Builder { arguments, words: Vec::new() };
        builder.add_matches()?;
        builder.add_comment()?;
        // Without a value, `set` is an option of the `recent` match.
        if builder.arguments.get("set").is_some_and(python::is_true) {
            builder.add("set", "--match-set")?;
        }
        let names = Vec::from_iter(builder.arguments.keys().map(|name| name.as_str().to_owned()));
        let jumps = ["j", "jump", "target"];
        for name in names.iter().filter(|it| !jumps.contains(&it.as_str()) && !is_of_target(it)) {
            builder.add(name, &flag(name)?)?;
        }
        for name in jumps {
            builder.add(name, "--jump")?;
        }
        for name in names.iter().filter(|name| is_of_target(name)) {
            match name.ends_with("prefix") {
                true => builder.add_text(name)?,
                false => builder.add(name, &flag(name)?)?,
            }
        }
        Ok(Self(builder.words))
    }
}

fn is_of_target(name: &str) -> bool {
    TARGET_OPTIONS.split(' ').any(|it| it == name)
        || TARGET_PREFIXES.iter().any(|it| name.starts_with(it)) && name != "set-counters"
}

fn flag(name: &str) -> Result<String> {
    check_characters(name, "an option of iptables", "-_")?;
    Ok(format!("{}{name}", if name.len() == 1 { "-" } else { "--" }))
}

/// The members of a list, or else the value itself, as text.
fn texts(value: &Value) -> Vec<String> {
    match value {
        Value::Null => Vec::new(),
        Value::Array(members) => members.iter().map(python::text).collect(),
        other => vec![python::text(other)],
    }
}

/// Splits at commas, except those in the options of the last match.
fn split_matches(text: &str) -> impl Iterator<Item = &str> {
    let names = text.split_once(" -").map_or(text, |(names, _)| names);
    text.splitn(names.split(',').count(), ',')
}

/// The text after a leading `!` or `not`.
fn negated(text: &str) -> Option<&str> {
    text.strip_prefix('!').or_else(|| text.strip_prefix("not ")).map(str::trim_start)
}

struct Builder {
    /// The arguments that are not yet in `words`.
    arguments: Map,
    words: Vec<String>,
}

impl Builder {
    fn add_matches(&mut self) -> Result<()> {
        let matches = texts(&self.arguments.remove("match").unwrap_or_default());
        self.add("if", "-i")?;
        self.add("of", "-o")?;
        self.add("protocol", "-p")?;
        // The policy match has an option of this name.
        if matches != ["policy"] {
            self.add("proto", "-p")?;
        }
        for name in matches
            .iter()
            .flat_map(|it| split_matches(it))
            .map(str::trim)
            .filter(|name| !name.is_empty())
        {
            self.push("match", "-m", &[name.into()])?;
            if ["pknock", "quota2", "recent"].contains(&name) {
                self.add("name_", "--name")?;
            }
        }
        self.add("proto", "--proto")?;
        for set in texts(&self.arguments.remove("match-set").unwrap_or_default()) {
            self.words.extend(["-m".into(), "set".into()]);
            self.push("match-set", "--match-set", &[set])?;
        }
        self.load_match("state", "connstate");
        self.add("connstate", "--state")?;
        self.add("dport", "--dport")?;
        self.add("sport", "--sport")?;
        for name in ["dports", "sports"] {
            self.load_match("multiport", name);
            self.add(name, &flag(name)?)?;
        }
        Ok(())
    }

    fn add_comment(&mut self) -> Result<()> {
        self.load_match("comment", "comment");
        self.add_text("comment")
    }

    /// Adds the match that an argument needs, unless the rule has it.
    fn load_match(&mut self, name: &str, argument: &str) {
        let is_loaded = self.words.windows(2).any(|pair| pair == ["-m", name]);
        if self.arguments.contains_key(argument) && !is_loaded {
            self.words.extend(["-m".into(), name.into()]);
        }
    }

    /// Moves an argument into the rule, if it was given.
    fn add(&mut self, name: &str, flag: &str) -> Result<()> {
        self.arguments.remove(name).map_or(Ok(()), |value| self.push(name, flag, &texts(&value)))
    }

    /// Like [`add`](Self::add), for free text, which stays one word.
    fn add_text(&mut self, name: &str) -> Result<()> {
        let Some(value) = self.arguments.remove(name) else { return Ok(()) };
        let text = python::text(&value);
        check_line(&text).with_context(|| format!("argument `{name}`"))?;
        let unquoted = text.strip_prefix('"').and_then(|it| it.strip_suffix('"'));
        let text = unquoted.filter(|it| !it.contains('"')).unwrap_or(&text);
        self.words.extend([flag(name)?, text.into()]);
        Ok(())
    }

    /// Adds an option with its values, which are joined with commas. The result may be several
    /// words, as for `tcp-flags`, but only a target or a match may be followed by other options.
    fn push(&mut self, name: &str, flag: &str, values: &[String]) -> Result<()> {
        if values.iter().any(|value| negated(value).is_some()) {
            self.words.push("!".into());
        }
        let values = Vec::from_iter(values.iter().map(|value| negated(value).unwrap_or(value)));
        let words =
            Rule::try_from(values.join(",")).with_context(|| format!("argument `{name}`"))?.0;
        let checked = if ["--jump", "-m"].contains(&flag) { 1 } else { words.len() };
        ensure!(
            !words.iter().take(checked).any(|word| word.starts_with('-')),
            "argument `{name}`: its value has an option; give that as an argument of its own"
        );
        self.words.push(flag.into());
        self.words.extend(words);
        Ok(())
    }
}
