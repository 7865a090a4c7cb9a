//! Running a file, and `include`, `import`, `extends` and `block`.

use std::rc::Rc;
use std::sync::Arc;

use super::frame::Frame;
use super::{Activation, Context, Output};
use crate::syntax::tree::{Expression, File, Locals};
use crate::value::RenderObject;
use crate::{Error, Result, Template, Text, UseKind, Value, fail, nested, note_difference, spend};

/// A template that has been executed for an import.
pub(crate) struct Module {
    pub(crate) name: Text,
    pub(crate) output: Output,
    context: Rc<Context>,
}

impl Module {
    pub(crate) fn export(&self, name: &str) -> Option<Value> {
        self.context.export(name)
    }
}

impl RenderObject for Rc<Module> {
    fn kind(&self) -> &'static str {
        "a template"
    }

    fn attribute(&self, name: &str) -> Result<Option<Value>> {
        Ok(self.export(name))
    }

    fn as_module(&self) -> Option<(&str, &str)> {
        Some((&self.name, &self.output.text))
    }
}

/// Runs a file, and then the one that it extends.
pub(super) fn run(
    template: &Arc<Template>,
    context: &Rc<Context>,
    output: &mut Output,
) -> Result<()> {
    check_names(template, context)?;
    let frame = Frame::new(template.root.slots, None)?;
    if template.uses_self {
        frame.set(0, Some(Value::render_object(context.clone())));
    }
    let known = context.inheritance_chain.borrow().len();
    let own = Activation { template: template.clone(), context: context.clone(), frame };
    nested(|| {
        own.function(&template.root, output)?;
        let parent = context.inheritance_chain.borrow().get(known).cloned();
        parent.map_or(Ok(()), |parent| run(&parent, context, output))
    })
}

/// Checks that all filters and tests exist. An unknown one is an error even in a macro that is
/// never called.
fn check_names(template: &Template, context: &Context) -> Result<()> {
    spend(template.uses.len())?;
    for used in template.uses.iter().filter(|used| !used.is_conditional) {
        let found = match used.kind {
            UseKind::Filter => context.render.dialect.filter(&used.name),
            UseKind::Test => context.render.dialect.test(&used.name),
            _ => continue,
        };
        found.map_err(|error| error.at(&template.name, used.line))?;
    }
    Ok(())
}

impl Activation {
    /// Loads the first of `names` that exists. The inner error means that none does.
    fn find(&self, names: &[Value]) -> Result<Result<Arc<Template>>> {
        for name in names.iter().filter(|name| names.len() == 1 || !name.is_undefined()) {
            let problem = || {
                name.mismatch(format_args!("a file's name must be text, and is {}", name.kind()))
            };
            let name = name.as_str().ok_or_else(problem)?;
            spend(1024 + name.len())?;
            if let Some(template) = self.context.render.host.load(name, &self.template.name)? {
                return Ok(Ok(template));
            }
        }
        let names = Vec::from_iter(names.iter().filter_map(Value::as_str)).join("`, nor `");
        Ok(Err(Error::new(format!("there is no template `{names}`"))))
    }

    fn load(&self, name: &Expression) -> Result<Arc<Template>> {
        let found = self.find(&[self.evaluate(name)?]);
        self.report_difference(name.line);
        found?
    }

    pub(super) fn include(
        &self,
        file: &File,
        ignores_missing: bool,
        output: &mut Output,
    ) -> Result<()> {
        let name = self.evaluate(&file.name)?;
        let names = if name.as_sequence().is_some() { name.members()? } else { vec![name] };
        let template = match self.find(&names)? {
            Err(_) if ignores_missing => return Ok(()),
            found => found?,
        };
        self.report_difference(file.name.line);
        self.context.render.host.included(&template);
        let Some(locals) = &file.locals else {
            let module = self.module(&template, None)?;
            if !output.keeps_spans {
                note_difference(
                    "`include ... without context` in a macro or block, whose text Salt misplaces",
                );
            }
            return output.append(&module.output);
        };
        run(
            &template,
            &Context::new(self.context.render.clone(), self.variables(locals)?, &template),
            output,
        )
    }

    pub(super) fn import(&self, file: &File) -> Result<Rc<Module>> {
        self.module(&self.load(&file.name)?, file.locals.as_ref())
    }

    fn module(&self, template: &Arc<Template>, locals: Option<&Locals>) -> Result<Rc<Module>> {
        let (render, name) = (&self.context.render, template.name.clone());
        if let (None, Some(module)) = (locals, render.modules.borrow().get(&name)) {
            return Ok(module.clone());
        }
        let variables =
            locals.map_or_else(|| Ok(render.host.globals()), |it| self.variables(it))?;
        let (context, mut output) =
            (Context::new(render.clone(), variables, template), Output::with_spans());
        run(template, &context, &mut output)?;
        let module = Rc::new(Module { name: name.clone(), output, context });
        if locals.is_none() {
            render.modules.borrow_mut().insert(name, module.clone());
        }
        Ok(module)
    }

    pub(super) fn extend(&self, name: &Expression, output: &mut Output) -> Result<()> {
        if std::mem::replace(&mut output.is_muted, true) {
            fail!("a template can extend only one other");
        }
        self.load(name).map(|parent| self.context.inheritance_chain.borrow_mut().push(parent))
    }

    /// Renders a block. `locals` is set for a scoped block.
    pub(super) fn block(
        &self,
        name: &str,
        locals: Option<&Locals>,
        is_required: bool,
        output: &mut Output,
    ) -> Result<()> {
        let mut context = self.context.clone();
        if let Some(locals) = locals {
            context = Context::new(context.render.clone(), self.variables(locals)?, &self.template);
            context.inheritance_chain.replace(self.context.inheritance_chain.borrow().clone());
            context.autoescape.set(self.context.autoescape.get());
        }
        match context.find_block(name, 0) {
            Some(block) if !is_required || block.parent().is_some() => block.write(output),
            _ => fail!("the required block `{name}` is not defined"),
        }
    }
}
