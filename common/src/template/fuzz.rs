//! Damaged templates, put to the rewrite and then rendered.

use std::error::Error;

use minijinja::machinery::{Token, parse};

use super::rewrite::rewrite;
use super::tests::render;
use super::{RenderError, tags};
use crate::mutator::Mutator;

const SYNTAX: &str = "{{ }} {% %} {%- -%} {{- +%} {# #} ( ) [ ] { } [] {} () , : . | % ~ * ** = - ns.x \
    (1,) < >= [1] %2 %[1] \tif\t \telse\t \tin\t \tis\t \tnot\t \tas\t \tand\t \trecursive \tset\t \tdo\t \
    kwargs varargs loop caller() none {%raw%} {%endraw%} {%else%} {%endif%} {%endfor%} {%endset%} \
    {%break%} {%endmacro%} {%endload%} import_yaml load_yaml";

fn templates() -> Mutator {
    let cases = include_str!("cases.txt").split("\n\n---\n");
    Mutator::new(cases.filter_map(|case| Some(case.split_once("\n=>\n")?.0)), SYNTAX)
}

/// What lies outside the tags.
fn plain_text(source: &str) -> String {
    String::from_iter(tags::tokens(source).into_iter().map(|(token, _)| match token {
        Token::TemplateData(text) => text,
        _ => "",
    }))
}

/// The parser takes `not` for a variable in `a % not`, and for the operator in `__mod(a, not)`.
fn has_variable_not(rewritten: &str) -> bool {
    use Token::{Comma, Ident, ParenClose};
    let tokens = Vec::from_iter(tags::tokens(rewritten).into_iter().map(|(token, _)| token));
    tokens.windows(3).any(|tokens| {
        matches!(
            tokens,
            [Ident("__mod"), _, Ident("not")]
                | [_, Ident("not"), Comma | ParenClose]
                | [Comma, Ident("not"), _]
        )
    })
}

/// It also takes the second `or` of `a or or` for a variable.
fn has_stray_operator(source: &str) -> bool {
    tags::tokens(source).windows(2).any(|pair| match (&pair[0].0, &pair[1].0) {
        (Token::Ident("not"), Token::Ident("in")) => false,
        (Token::Ident("not"), Token::Ident("if" | "recursive")) => true,
        (before, Token::Ident("and" | "or" | "in" | "is")) => !tags::ends_operand(before),
        _ => false,
    })
}

#[test]
fn the_rewrite_keeps_the_lines_the_plain_text_and_good_syntax() {
    templates().run_on_text(5000, |source, _| {
        let check_syntax = |source| parse(source, "t", Default::default()).map(drop);
        match rewrite("t", source) {
            Ok(rewritten) => {
                assert_eq!(rewritten.matches('\n').count(), source.matches('\n').count());
                assert_eq!(plain_text(&rewritten), plain_text(source), "{rewritten}");
                if let Err(error) = check_syntax(&rewritten)
                    && !has_variable_not(&rewritten)
                {
                    assert!(error.to_string().contains("recursion"), "{error}: {rewritten}");
                }
            }
            Err(error) if error.source().is_some_and(|cause| cause.is::<RenderError>()) => {}
            Err(error) => {
                assert!(check_syntax(source).is_err() || has_stray_operator(source), "{error}")
            }
        }
    });
}

#[test]
fn a_template_gives_text_or_an_error_of_its_own() {
    templates().run_on_text(2000, |source, _| {
        let shown = render(source);
        assert!(!shown.contains("the template engine failed"));
    });
}
