//! Splits a command into words like Python's `shlex.split`. Unlike a shell, and the crates that
//! imitate one, it has no comments or line continuations.

use anyhow::{Context, Result};

pub fn split(command: &str) -> Result<Vec<String>> {
    let (mut words, mut word) = (Vec::new(), None::<String>);
    let mut rest = command.chars();
    while let Some(c) = rest.next() {
        if matches!(c, ' ' | '\t' | '\r' | '\n') {
            words.extend(word.take());
            continue;
        }
        let word = word.get_or_insert_default();
        match c {
            '\\' => word.push(rest.next().context("the command ends with a backslash")?),
            quote @ ('\'' | '"') => loop {
                let mut next = || {
                    rest.next().with_context(|| format!("the command is missing a closing {quote}"))
                };
                match next()? {
                    c if c == quote => break,
                    '\\' if quote == '"' => match next()? {
                        c @ ('"' | '\\') => word.push(c),
                        c => word.extend(['\\', c]),
                    },
                    c => word.push(c),
                }
            },
            c => word.push(c),
        }
    }
    words.extend(word);
    Ok(words)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_quotes_and_backslashes_are_special() {
        let words = split(r#" a\ b '' 'c\'"d\"\$e" #f|$g "#).unwrap();
        assert_eq!(words, ["a b", "", r#"c\d"\$e"#, "#f|$g"]);
        assert!(split("a 'b").is_err() && split("a \\").is_err());
    }
}
