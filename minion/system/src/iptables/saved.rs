//! Rules in the format of `iptables-save`, from the kernel or from the file that restores them.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use brine_matchers::python_regex::Regex;
use brine_runtime::python;
use brine_wire::value::{Map, Value, json};

use super::Family;
use crate::Exec;
use crate::command::{SystemCommand, split_words};
use crate::line_file::LineFile;

/// The names that a rule's description has for these options. Any other has its own name.
const LONG_NAMES: [(&str, &str); 13] = [
    ("p", "protocol"),
    ("s", "source"),
    ("d", "destination"),
    ("j", "jump"),
    ("g", "goto"),
    ("i", "in-interface"),
    ("o", "out-interface"),
    ("f", "fragment"),
    ("m", "match"),
    ("sport", "source_port"),
    ("dport", "destination_port"),
    ("sports", "source-ports"),
    ("dports", "destination-ports"),
];

pub struct Ruleset(Vec<String>);

fn path_or_default(path: Option<&Path>, family: Family) -> &Path {
    path.unwrap_or(Path::new(match (Path::new("/etc/debian_version").exists(), family) {
        (true, Family::Ipv4) => "/etc/iptables/rules.v4",
        (true, Family::Ipv6) => "/etc/iptables/rules.v6",
        (false, Family::Ipv4) => "/etc/sysconfig/iptables",
        (false, Family::Ipv6) => "/etc/sysconfig/ip6tables",
    }))
}

impl Ruleset {
    pub fn current(ctx: &dyn Exec, family: Family) -> Result<Self> {
        let text = ctx.output(SystemCommand::new(&format!("{}-save", family.program())))?;
        Ok(Self(text.lines().map(String::from).collect()))
    }

    /// The default file is the one that the distribution restores at boot.
    pub fn read(ctx: &dyn Exec, path: Option<&Path>, family: Family) -> Result<Self> {
        let path = path_or_default(path, family);
        let file = LineFile::open(ctx, path)?;
        ensure!(file.exists(), "{} does not exist", path.display());
        Ok(Self(file.lines))
    }

    /// Writes the current rules, without the lines that match a pattern of the setting
    /// `iptables.save_filters`. Returns false if the file has these rules already.
    pub fn save(
        ctx: &dyn Exec,
        path: Option<&Path>,
        family: Family,
        filters: &Value,
    ) -> Result<bool> {
        let mut file = LineFile::open(ctx, path_or_default(path, family))?;
        let mut lines = Self::current(ctx, family)?.0;
        for pattern in filters.as_array().into_iter().flatten() {
            let regex = Regex::new(&python::text(pattern)).context("in iptables.save_filters")?;
            lines.retain(|line| !regex.is_match(line).unwrap_or(false));
        }
        if essentials(&lines) == essentials(&file.lines) {
            return Ok(false);
        }
        file.lines = lines;
        file.save().map(|()| true)
    }

    /// Each table's chains, with their policies, counters and rules.
    pub fn describe(&self) -> Result<Map> {
        let (mut tables, mut table) = (Map::new(), "");
        for line in &self.0 {
            if let Some(name) = line.strip_prefix('*') {
                table = name.trim();
                tables.insert(table, json!({}));
            }
            let Some(chains) = tables.get_mut(table) else { continue };
            if let Some(declaration) = line.strip_prefix(':') {
                let mut words = declaration.split([' ', '[', ':', ']']).filter(|it| !it.is_empty());
                let [chain, policy, packets, bytes] = [(); 4].map(|()| words.next().unwrap_or("0"));
                chains[chain] = json!({
                    "policy": policy, "packet count": packets, "byte count": bytes,
                    "rules": [], "rules_comment": {}
                });
            } else if let Some(rest) = line.strip_prefix("-A ") {
                let words = split_words(rest)?;
                let Some((name, words)) = words.split_first() else { continue };
                let chain = chains.get_mut(name);
                let chain = chain.with_context(|| format!("the chain {name} is not declared"))?;
                let rule = describe_rule(words);
                if let Some(comment) = rule["comment"][0].as_str() {
                    chain["rules_comment"][comment] = rule.clone();
                }
                chain["rules"]
                    .as_array_mut()
                    .into_iter()
                    .for_each(|rules| rules.push(rule.clone()));
            }
        }
        Ok(tables)
    }
}

/// The lines without the timestamps and counters, which change by themselves.
fn essentials(lines: &[String]) -> Vec<&str> {
    let lines =
        lines.iter().map(|line| line.trim()).filter(|it| !it.is_empty() && !it.starts_with('#'));
    lines
        .map(|it| if it.starts_with(':') { it.split(" [").next().unwrap_or(it) } else { it })
        .collect()
}

/// Each option with a list of its values. A negated value begins with `!`.
fn describe_rule(words: &[String]) -> Value {
    let mut options: Vec<(&str, Vec<&str>)> = Vec::new();
    let mut is_negated = false;
    for word in words {
        let awaits_text = options.last().is_some_and(|(name, values)| {
            values.is_empty() && (*name == "comment" || name.ends_with("prefix"))
        });
        if word == "!" && !awaits_text {
            is_negated = true;
        } else if word.starts_with('-') && !awaits_text {
            let values = Vec::from_iter(std::mem::take(&mut is_negated).then_some("!"));
            options.push((word.trim_start_matches('-'), values));
        } else if let Some((_, values)) = options.last_mut() {
            values.push(word);
        }
    }
    let mut rule = Map::new();
    for (name, values) in options {
        let name = LONG_NAMES.iter().find(|(short, _)| *short == name).map_or(name, |it| it.1);
        if let Some(list) = rule.entry(name).or_insert_with(|| json!([])).as_array_mut() {
            list.push(values.join(" ").into());
        }
    }
    rule.into()
}
