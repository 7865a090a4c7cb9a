//! The grammar of tags.

use std::sync::Arc;

use super::UseKind;
use super::expressions::{constant, node, variable};
use super::lexer::Token;
use super::parser::{Parser, Place};
use super::tree::{
    Block, Body, CallArguments, Expression, ExpressionKind, File, FilteredBody, For, Function,
    Literal, LoopCondition, Macro, Statement, StatementKind as Kind, Target, Variable,
};
use crate::error::Result;
use crate::{Text, fail};

/// The name of the macro that a `load_*` block compiles to. It is not a valid identifier, so it
/// cannot collide.
const LOADED: &str = "_ loaded";

type Parameters = Vec<(Variable, Option<Expression>)>;

impl<'a> Parser<'a> {
    /// Parses statements up to a tag that starts with one of `ends`, and returns that word too. If
    /// `ends` is empty, parses to the end of the file.
    pub(super) fn statements(&mut self, ends: &[&str]) -> Result<(Vec<Statement>, &'a str)> {
        let mut all = Vec::new();
        loop {
            let line = self.line();
            let kinds = if let Token::Text(text) = &mut self.tokens[self.at].token {
                self.at += 1;
                vec![Kind::Text(std::mem::take(text))]
            } else if self.skip(Token::PrintStart) {
                let value = self.items(Self::expression)?;
                self.expect(Token::PrintEnd)?;
                vec![self.print(value)]
            } else if self.skip(Token::TagStart) {
                let word = self.name()?;
                if ends.contains(&word) {
                    return Ok((all, word));
                }
                let kinds = self.nested(|parser| parser.tag(word, ends))?;
                self.expect(Token::TagEnd)?;
                kinds
            } else if let Some(end) = ends.last() {
                return Err(self.expected(&format!("`{end}`")));
            } else {
                return Ok((all, ""));
            };
            all.extend(kinds.into_iter().map(|kind| Statement { kind, line }));
        }
    }

    fn print(&mut self, value: Expression) -> Kind {
        if self.place.is_in_load_block {
            self.print_in_load_block.get_or_insert(value.line);
        }
        Kind::Print { value, is_escaped: self.place.is_escaped }
    }

    /// Reads what follows a tag's first word.
    fn tag(&mut self, word: &str, ends: &[&str]) -> Result<Vec<Kind>> {
        Ok(vec![match word {
            "if" => self.within(Place { is_conditional: true, ..self.place }, Self::branches)?,
            "for" => self.for_loop()?,
            "break" | "continue" if !self.place.is_in_loop => fail!("`{word}` is outside any loop"),
            "break" => Kind::Break,
            "continue" => Kind::Continue,
            "do" => Kind::Do(self.items(Self::expression)?),
            "set" => self.set()?,
            "filter" => Kind::FilterBlock(self.filtered_body(true, "endfilter")?),
            "with" => self.with()?,
            "autoescape" => self.autoescape()?,
            "macro" => {
                let name = self.assignable()?;
                self.expect(Token::Symbol("("))?;
                let parameters = self.parameters()?;
                Kind::Macro(name.into(), self.macro_body(Some(name), parameters, "endmacro")?)
            }
            "call" => self.call_block()?,
            "block" => self.block()?,
            "extends" if self.place.is_in_scope => fail!("`extends` must be at the top level"),
            "extends" => Kind::Extends(self.file_name()?),
            "include" => {
                let (name, ignores_missing) =
                    (self.file_name()?, self.skip_words("ignore", "missing"));
                Kind::Include { file: file(name, self.context().unwrap_or(true)), ignores_missing }
            }
            "import" => self.import().map(|(file, name)| Kind::Import(file, name.into()))?,
            "from" => self.import_names()?,
            "print" => {
                return self.comma_list(|parser| parser.expression().map(|it| parser.print(it)));
            }
            "import_yaml" | "import_json" | "import_text" => return self.import_data(word),
            "load_yaml" | "load_json" | "load_text" => return self.load_block(word),
            "profile" => {
                self.expect(Token::Name("as"))?;
                return Ok(vec![
                    Kind::Do(self.expression()?),
                    Kind::Group(self.until(&["endprofile"])?.0),
                ]);
            }
            _ => match ends.last() {
                Some(end) => fail!("the tag `{word}` is unknown here; `{end}` is still to come"),
                None => fail!("the tag `{word}` is unknown here"),
            },
        }])
    }

    /// Reads the end of an opening tag, and the statements after it.
    fn until(&mut self, ends: &[&str]) -> Result<(Vec<Statement>, &'a str)> {
        self.skip_symbol(":");
        self.expect(Token::TagEnd)?;
        self.statements(ends)
    }

    fn body(&mut self, place: Place, ends: &[&str]) -> Result<(Body, &'a str)> {
        let place = Place { is_conditional: false, is_in_scope: true, ..place };
        let (statements, end) = self.within(place, |parser| parser.until(ends))?;
        Ok((Body { scope: Vec::new(), statements }, end))
    }

    /// Items up to the end of the tag.
    fn comma_list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while *self.peek() != Token::TagEnd {
            if !items.is_empty() {
                self.expect(Token::Symbol(","))?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn branches(&mut self) -> Result<Kind> {
        let mut branches = Vec::new();
        loop {
            let test = self.items(Self::or)?;
            let (statements, end) = self.until(&["elif", "else", "endif"])?;
            branches.push((test, statements));
            match end {
                "elif" => {}
                "else" => return Ok(Kind::If { branches, otherwise: self.until(&["endif"])?.0 }),
                _ => return Ok(Kind::If { branches, otherwise: Vec::new() }),
            }
        }
    }

    fn for_loop(&mut self) -> Result<Kind> {
        let (start, outer_mentions) = (self.at, self.mentions.len());
        let target = self.target(false)?;
        self.expect(Token::Name("in"))?;
        let over = self.items(Self::or)?;
        let mut condition = None;
        if self.skip_word("if") {
            let test = self.expression()?;
            // The condition has its own scope, so parse the target again for it.
            let end = std::mem::replace(&mut self.at, start);
            condition = Some(LoopCondition {
                target: self.target(false)?,
                test,
                function: Function::default(),
            });
            self.at = end;
        }
        let is_recursive = self.skip_word("recursive");
        let (mentions, blocks) = (self.mentions.len(), self.blocks.len());
        let (body, end) =
            self.body(Place { is_in_loop: true, ..self.place }, &["else", "endfor"])?;
        let needs_state =
            is_recursive || self.reads("loop", mentions) || self.blocks.len() > blocks;
        let place = Place { is_in_loop: self.place.is_in_loop && !is_recursive, ..self.place };
        let otherwise =
            if end == "else" { self.body(place, &["endfor"])?.0 } else { Body::default() };
        if self.mentions[outer_mentions..].contains(&("loop", false)) {
            fail!("`loop` cannot be assigned in a loop");
        }
        let (state, recursive_slots) =
            (needs_state.then(|| "loop".into()), is_recursive.then_some(0));
        Ok(Kind::For(Arc::new(For {
            target,
            over,
            condition,
            state,
            body,
            otherwise,
            recursive_slots,
        })))
    }

    fn assignable(&mut self) -> Result<&'a str> {
        let name = self.name()?;
        if constant(name).is_some() {
            fail!("`{name}` cannot be assigned");
        }
        Ok(name)
    }

    fn assigned(&mut self) -> Result<Variable> {
        let name = self.assignable()?;
        self.mentions.push((name, false));
        Ok(name.into())
    }

    fn target(&mut self, allows_namespace: bool) -> Result<Target> {
        let one = |parser: &mut Self| {
            if parser.skip_symbol("(") {
                let inner = parser.nested(|parser| parser.target(false))?;
                parser.expect(Token::Symbol(")")).map(|()| inner)
            } else if allows_namespace && *parser.peek_at(1) == Token::Symbol(".") {
                let namespace = parser.name()?.into();
                parser.at += 1;
                Ok(Target::Attribute(namespace, parser.name()?.into()))
            } else {
                parser.assigned().map(Target::Variable)
            }
        };
        let first = one(self)?;
        if *self.peek() != Token::Symbol(",") {
            return Ok(first);
        }
        let mut all = vec![first];
        while self.skip_symbol(",") && !matches!(self.peek(), Token::TagEnd | Token::Symbol(")")) {
            all.push(one(self)?);
        }
        Ok(Target::Tuple(all))
    }

    fn set(&mut self) -> Result<Kind> {
        let target = self.target(true)?;
        if self.skip_symbol("=") {
            return Ok(Kind::Set(target, self.items(Self::expression)?));
        }
        Ok(Kind::SetBlock(target, self.filtered_body(false, "endset")?))
    }

    fn filtered_body(&mut self, starts_with_filter: bool, end: &str) -> Result<FilteredBody> {
        let mut filters = Vec::new();
        while starts_with_filter && filters.is_empty() || self.skip_symbol("|") {
            filters.push(self.filter()?);
        }
        let is_escaped = self.place.is_escaped;
        Ok(FilteredBody { filters, body: self.body(self.place, &[end])?.0, is_escaped })
    }

    fn with(&mut self) -> Result<Kind> {
        let assignments = self.comma_list(|parser| {
            let target = parser.target(false)?;
            parser.expect(Token::Symbol("="))?;
            Ok((target, parser.expression()?))
        })?;
        Ok(Kind::With(assignments, self.body(self.place, &["endwith"])?.0))
    }

    fn autoescape(&mut self) -> Result<Kind> {
        let ExpressionKind::Literal(Literal::Bool(is_escaped)) = *self.expression()?.kind else {
            fail!("`autoescape` is supported only with `true` or `false`");
        };
        let (body, _) = self.body(Place { is_escaped, ..self.place }, &["endautoescape"])?;
        Ok(Kind::Autoescape(is_escaped, body))
    }

    /// Parses a macro's parameters, after the `(`.
    fn parameters(&mut self) -> Result<Parameters> {
        let all = self.separated(")", |parser| {
            Ok((
                parser.assigned()?,
                parser.skip_symbol("=").then(|| parser.expression()).transpose()?,
            ))
        })?;
        for (place, (Variable { name, .. }, default)) in all.iter().enumerate() {
            if all[..place].iter().any(|(earlier, _)| earlier.name == *name) {
                fail!("the parameter `{name}` is given twice");
            } else if default.is_none() && place > 0 && all[place - 1].1.is_some() {
                fail!("the parameter `{name}` needs a default, as the one before it has");
            }
        }
        Ok(all)
    }

    fn macro_body(
        &mut self,
        name: Option<&str>,
        parameters: Parameters,
        end: &str,
    ) -> Result<Arc<Macro>> {
        let mentions = self.mentions.len();
        let (body, _) = self.body(Place { is_in_loop: false, ..self.place }, &[end])?;
        let [caller, kwargs, varargs] = ["caller", "kwargs", "varargs"].map(|name| {
            let is_declared = parameters.iter().any(|(parameter, _)| &*parameter.name == name);
            (!is_declared && self.reads(name, mentions)).then(|| name.into())
        });
        let (name, function) = (name.map(Text::from), Function { slots: 0, body });
        Ok(Arc::new(Macro { name, parameters, caller, kwargs, varargs, function }))
    }

    fn call_block(&mut self) -> Result<Kind> {
        let parameters = if self.skip_symbol("(") { self.parameters()? } else { Vec::new() };
        let call = self.expression()?;
        if !matches!(*call.kind, ExpressionKind::Call(..)) {
            fail!("`call` must be followed by a call");
        }
        Ok(Kind::CallBlock(call, self.macro_body(None, parameters, "endcall")?))
    }

    fn block(&mut self) -> Result<Kind> {
        let (word, mentions) = (self.name()?, self.mentions.len());
        let (is_scoped, is_required) = (self.skip_word("scoped"), self.skip_word("required"));
        let place = Place { is_in_loop: false, is_escaped: false, ..self.place };
        let (name, (body, _)) = (Text::from(word), self.body(place, &["endblock"])?);
        self.skip_word(word);
        let is_blank =
            |it: &Statement| matches!(&it.kind, Kind::Text(text) if text.trim().is_empty());
        if is_required && !body.statements.iter().all(is_blank) {
            fail!("the required block `{name}` must be empty");
        } else if self.blocks.iter().any(|block| block.name == name) {
            fail!("the block `{name}` is defined twice");
        }
        let [uses_self, uses_super] = ["self", "super"].map(|name| self.reads(name, mentions));
        self.mentions.truncate(mentions);
        let function = Function { slots: 0, body };
        self.blocks.push(Block { name: name.clone(), function, uses_self, uses_super });
        let (locals, is_top_level) = (is_scoped.then(Vec::new), !self.place.is_in_scope);
        Ok(Kind::Block { name, locals, is_required, is_top_level })
    }

    fn file_name(&mut self) -> Result<Expression> {
        let name = self.expression()?;
        if let Some(fixed) = name.kind.as_text() {
            self.record_use(UseKind::Template, fixed, name.line);
        }
        Ok(name)
    }

    /// Reads `with context` or `without context`.
    fn context(&mut self) -> Option<bool> {
        let with = self.skip_words("with", "context");
        (with || self.skip_words("without", "context")).then_some(with)
    }

    fn import(&mut self) -> Result<(File, &'a str)> {
        let name = self.file_name()?;
        self.expect(Token::Name("as"))?;
        let target = self.assignable()?;
        Ok((file(name, self.context().unwrap_or(false)), target))
    }

    fn import_names(&mut self) -> Result<Kind> {
        let (name, mut names) = (self.file_name()?, Vec::new());
        self.expect(Token::Name("import"))?;
        let with_context = loop {
            if let Some(with_context) = self.context() {
                break with_context;
            }
            let exported = self.assignable()?;
            if exported.starts_with('_') {
                fail!("`{exported}` begins with `_`, so it cannot be imported");
            }
            let alias = if self.skip_word("as") { self.assignable()? } else { exported };
            names.push((exported.into(), alias.into()));
            if !self.skip_symbol(",") {
                break self.context().unwrap_or(false);
            }
        };
        Ok(Kind::FromImport(file(name, with_context), names))
    }

    /// `import_yaml FILE as NAME` is an import whose output goes through the filter `load_yaml`.
    fn import_data(&mut self, word: &str) -> Result<Vec<Kind>> {
        let (line, (file, name)) = (self.line(), self.import()?);
        let filter = word.replace("import", "load").into();
        let data =
            ExpressionKind::Filter(node(variable(name), line)?, filter, CallArguments::default());
        Ok(vec![
            Kind::Import(file, name.into()),
            Kind::Set(Target::Variable(name.into()), node(data, line)?),
        ])
    }

    /// `load_yaml as NAME` is a macro whose output goes through the filter `load_yaml`.
    fn load_block(&mut self, word: &str) -> Result<Vec<Kind>> {
        let line = self.line();
        self.expect(Token::Name("as"))?;
        let target = self.target(false)?;
        let place = Place {
            is_in_load_block: self.place.is_in_load_block || word != "load_text",
            ..self.place
        };
        let body = self.within(place, |parser| parser.macro_body(None, Vec::new(), "endload"))?;
        let text = ExpressionKind::Call(node(variable(LOADED), line)?, CallArguments::default());
        let data = ExpressionKind::Filter(node(text, line)?, word.into(), CallArguments::default());
        Ok(vec![Kind::Macro(LOADED.into(), body), Kind::Set(target, node(data, line)?)])
    }
}

fn file(name: Expression, with_context: bool) -> File {
    File { name, locals: with_context.then(Vec::new) }
}
