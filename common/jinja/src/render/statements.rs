//! Runs statements.

use super::{Activation, Closure, Output, Span};
use crate::syntax::tree::{
    Body, Expression, ExpressionKind, FilteredBody, Function, Statement, StatementKind as Kind,
};
use crate::{Result, Value, limits, spend};

/// The control flow after a statement.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Flow {
    Next,
    Break,
    Continue,
}

impl Activation {
    /// Runs a file or a block. Its output is kept even if the enclosing file extends another.
    pub(super) fn function(&self, function: &Function, output: &mut Output) -> Result<()> {
        let was_muted = std::mem::replace(&mut output.is_muted, false);
        self.enter(&function.body)?;
        self.statements(&function.body.statements, output)?;
        output.is_muted = was_muted;
        Ok(())
    }

    pub(super) fn scoped(&self, body: &Body, output: &mut Output) -> Result<Flow> {
        self.enter(body)?;
        let flow = self.statements(&body.statements, output);
        self.leave(body);
        flow
    }

    pub(super) fn statements(&self, statements: &[Statement], output: &mut Output) -> Result<Flow> {
        limits::with_stack(|| {
            for Statement { kind, line } in statements {
                let flow = spend(limits::STEP).and_then(|()| self.statement(kind, *line, output));
                self.report_difference(*line);
                match flow.map_err(|error| error.at(&self.template.name, *line))? {
                    Flow::Next => {}
                    other => return Ok(other),
                }
            }
            Ok(Flow::Next)
        })
    }

    fn statement(&self, kind: &Kind, line: u32, output: &mut Output) -> Result<Flow> {
        match kind {
            Kind::Text(_) | Kind::Print { .. } | Kind::Block { is_top_level: true, .. }
                if output.is_muted => {}
            Kind::Text(text) => {
                output.write(text, |start| Span { is_literal: true, ..self.span(start, line) })?
            }
            Kind::Print { value, is_escaped } => {
                let value = self.evaluate(value)?;
                let text = match value {
                    Value::Blank => return Ok(Flow::Next),
                    _ if *is_escaped && value.as_module().is_none() => {
                        value.same_kind(value.printed()?).escaped()?
                    }
                    _ => value.printed()?,
                };
                self.print(&text, &value, line, output)?;
            }
            Kind::Do(value) => drop(self.evaluate(value)?),
            Kind::If { branches, otherwise } => {
                for (test, statements) in branches {
                    if self.is_truthy(test)? {
                        return self.statements(statements, output);
                    }
                }
                return self.statements(otherwise, output);
            }
            Kind::Group(statements) => return self.statements(statements, output),
            Kind::For(each) => return self.for_loop(each, output),
            Kind::Break => return Ok(Flow::Break),
            Kind::Continue => return Ok(Flow::Continue),
            Kind::Set(target, value) => self.assign(target, self.evaluate(value)?)?,
            Kind::SetBlock(target, block) => {
                return self.filtered(block, false, |value| match self.context.autoescape.get() {
                    true => self.assign(target, Value::Markup(value.text()?)),
                    false => self.assign(target, value),
                });
            }
            Kind::FilterBlock(block) => {
                return self
                    .filtered(block, output.is_muted, |text| self.print_text(&text, line, output));
            }
            Kind::With(assignments, body) => {
                for (target, value) in assignments {
                    self.assign(target, self.evaluate(value)?)?;
                }
                return self.scoped(body, output);
            }
            Kind::Autoescape(is_on, body) => {
                let outer = self.context.autoescape.replace(*is_on);
                return self.scoped(body, output).inspect(|_| self.context.autoescape.set(outer));
            }
            Kind::Macro(name, definition) => self.store(name, Closure::of(definition, self), true),
            Kind::CallBlock(call, definition) => {
                if let ExpressionKind::Call(function, written) = &*call.kind {
                    let (function, mut arguments) =
                        (self.evaluate(function)?, self.arguments(None, written)?);
                    arguments.named.insert(
                        written.named.len(),
                        ("caller".into(), Closure::of(definition, self)),
                    );
                    self.print_text(&function.call(arguments)?, line, output)?;
                }
            }
            Kind::Include { file, ignores_missing } => {
                self.include(file, *ignores_missing, output)?
            }
            Kind::Import(file, name) => {
                self.store(name, Value::render_object(self.import(file)?), false)
            }
            Kind::FromImport(file, names) => {
                let module = self.import(file)?;
                for (name, variable) in names {
                    let undefined = || {
                        Value::Undefined(
                            format!("`{name}`, which {} does not set,", module.name).into(),
                        )
                    };
                    self.store(variable, module.export(name).unwrap_or_else(undefined), false);
                }
            }
            Kind::Extends(name) => self.extend(name, output)?,
            Kind::Block { name, locals, is_required, .. } => {
                self.block(name, locals.as_ref(), *is_required, output)?
            }
        }
        Ok(Flow::Next)
    }

    pub(super) fn is_truthy(&self, test: &Expression) -> Result<bool> {
        self.evaluate(test)?.is_true().map_err(|error| error.at(&self.template.name, test.line))
    }

    /// Renders a block, applies its filters and passes the result to `then`, unless the block exits
    /// by `break` or `continue`.
    fn filtered(
        &self,
        block: &FilteredBody,
        is_muted: bool,
        then: impl FnOnce(Value) -> Result<()>,
    ) -> Result<Flow> {
        let mut text = Output { is_muted, ..Output::default() };
        self.enter(&block.body)?;
        let flow = self.statements(&block.body.statements, &mut text)?;
        if flow == Flow::Next {
            let mut filters = block.filters.iter();
            then(filters.try_fold(text.into_value(block.is_escaped), |value, (name, it)| {
                self.filter(name, value, it)
            })?)?;
        }
        self.leave(&block.body);
        Ok(flow)
    }

    /// Prints what a `filter` or `call` block gives, which must be text.
    fn print_text(&self, value: &Value, line: u32, output: &mut Output) -> Result<()> {
        let problem = || {
            value.mismatch(format_args!("this block must give text, and gives {}", value.kind()))
        };
        self.print(value.as_str().ok_or_else(problem)?, value, line, output)
    }

    fn print(&self, text: &str, value: &Value, line: u32, output: &mut Output) -> Result<()> {
        let value =
            if output.keeps_spans { self.context.render.host.printed(value, text)? } else { None };
        output.write(text, |start| Span { value, ..self.span(start, line) })
    }

    fn span(&self, start: usize, line: u32) -> Span {
        Span { start, file: self.template.name.clone(), line, is_literal: false, value: None }
    }
}
