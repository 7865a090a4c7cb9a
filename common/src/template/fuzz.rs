//! Damaged templates, put to the rewrite and then rendered.

use minijinja::machinery::{Token, parse};

use super::rewrite::rewrite;
use super::tags;
use super::tests::render;
use crate::mutator::Mutator;

const SYNTAX: &str = "{{ }} {% %} {%- -%} {{- +%} {# #} ( ) [ ] { } [] {} () , : . | % ~ * ** = - ns.x \
    (1,) [1] %2 %[1] \tif\t \telse\t \tin\t \tis\t \tnot\t \tas\t \tand\t \trecursive \tset\t \tdo\t \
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

#[test]
fn the_rewrite_keeps_the_lines_the_plain_text_and_good_syntax() {
    templates().run_on_text(5000, |source, _| {
        let check_syntax = |source| parse(source, "t", Default::default()).map(drop);
        match rewrite("t", source) {
            Ok(rewritten) => {
                assert_eq!(rewritten.matches('\n').count(), source.matches('\n').count());
                assert_eq!(plain_text(&rewritten), plain_text(source), "{rewritten}");
                if let Err(error) = check_syntax(&rewritten) {
                    assert!(error.to_string().contains("recursion"), "{error}: {rewritten}");
                }
            }
            Err(error) if format!("{error:?}").contains("deeper than the limit") => {}
            Err(error) => assert!(check_syntax(source).is_err(), "{error}"),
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
