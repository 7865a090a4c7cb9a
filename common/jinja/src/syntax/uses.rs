//! Finds the functions and grains that a template references, for static checks of a state tree.

use super::UseKind;
use super::lexer::Token::{self, Name, String as Text, Symbol};

/// How many tokens [`at_start`] looks at.
pub(super) const LOOKAHEAD: usize = 7;

/// Returns the references made by the first tokens of an operand.
pub(super) fn at_start(tokens: [&Token<'_>; LOOKAHEAD]) -> Vec<(UseKind, String)> {
    let (function, rest) = match tokens {
        [Name("salt"), Symbol("["), Text(name), Symbol("]"), ..] => (name.clone(), &tokens[4..]),
        [Name("salt"), Symbol("."), Name(module), Symbol("."), Name(name), ..] => {
            (format!("{module}.{name}"), &tokens[5..])
        }
        [Name("salt"), Symbol("."), Name("get"), Symbol("("), Text(name), ..]
        | [Text(name), Name("in"), Name("salt"), ..]
        | [Text(name), Name("not"), Name("in"), Name("salt"), ..] => (name.clone(), &[][..]),
        [Name("grains"), Symbol("."), Name("get"), Symbol("("), Text(name), ..]
        | [Name("grains"), Symbol("["), Text(name), ..]
        | [Text(name), Name("in"), Name("grains"), ..]
        | [Text(name), Name("not"), Name("in"), Name("grains"), ..] => {
            return vec![(UseKind::Grain, name.clone())];
        }
        [Name("grains"), Symbol("."), Name(name), ..] => {
            return vec![(UseKind::Grain, (*name).into())];
        }
        _ => return Vec::new(),
    };
    let grain = match (function.as_str(), rest) {
        ("grains.get" | "grains.item" | "grains.has_value", [Symbol("("), Text(path), ..]) => {
            Some(path.clone())
        }
        _ => None,
    };
    [(UseKind::SaltFunction, function)]
        .into_iter()
        .chain(grain.map(|path| (UseKind::Grain, path)))
        .collect()
}
