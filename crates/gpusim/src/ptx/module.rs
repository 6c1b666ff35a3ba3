//! Reads a module's declarations, and gives each name its row, address or place in the code.

use std::collections::{HashMap, HashSet};

use super::decode::{decode, type_bytes};
use super::syntax::{Operand, Parsed, Tokens};
use super::{Kernel, Register, SHARED_START, SPECIAL_REGISTERS};
use crate::{Code, Result};

pub(crate) fn load(text: &str, architecture: u32) -> Result<Vec<Kernel>> {
    let mut tokens = Tokens::new(text);
    kernels(&mut tokens, architecture)
        .map_err(|problem| Code::InvalidPtx.because(format!("PTX line {}: {problem}", tokens.line)))
}

fn kernels(tokens: &mut Tokens, architecture: u32) -> Parsed<Vec<Kernel>> {
    let (mut kernels, mut shared) = (Vec::new(), Vec::new());
    while tokens.peek().is_some() {
        match tokens.take()? {
            ".version" | ".address_size" => drop(tokens.take()?),
            ".target" => {
                let target = tokens.take()?;
                if !target.trim_start_matches("sm_").parse().is_ok_and(|needed: u32| needed <= architecture) {
                    return Err(format!("an sm_{architecture} card cannot run {target}"));
                }
            }
            ".visible" | ".extern" | ".weak" => {}
            ".shared" => {
                shared.push(Variable::read(tokens)?);
                tokens.expect(";")?;
            }
            // The compiler leaves some that nothing uses. A use is an unknown name.
            ".global" => tokens.skip_statement()?,
            ".entry" => kernels.push(kernel(tokens, shared.clone())?),
            other => return Err(format!("unknown directive `{other}`")),
        }
    }
    Ok(kernels)
}

fn kernel<'a>(tokens: &mut Tokens<'a>, mut shared: Vec<Variable<'a>>) -> Parsed<Kernel> {
    let (mut kernel, mut names) = (Kernel { name: tokens.take()?.into(), ..Kernel::default() }, Names::new());
    tokens.expect("(")?;
    let mut end = 0;
    for parameter in tokens.list(")", |tokens| tokens.expect(".param").and_then(|()| Variable::read(tokens)))? {
        kernel.parameters.push(names.place(&parameter, &mut end)..end);
    }
    while !tokens.skip("{") {
        let (directive, mut threads) = (tokens.take()?, tokens.number()?);
        while tokens.skip(",") {
            threads *= tokens.number()?;
        }
        match directive {
            ".maxntid" => kernel.max_threads = Some(threads as u32),
            ".reqntid" => kernel.required_threads = Some(threads as u32),
            ".minnctapersm" | ".maxnreg" => {}
            other => return Err(format!("unknown directive `{other}`")),
        }
    }

    let (mut statements, mut depth) = (Vec::new(), 1);
    while depth > 0 {
        if tokens.skip("{") {
            depth += 1;
        } else if tokens.skip("}") {
            depth -= 1;
        } else if tokens.skip(".pragma") {
            tokens.skip_statement()?;
        } else if tokens.skip(".shared") {
            shared.push(Variable::read(tokens)?);
            tokens.expect(";")?;
        } else if tokens.skip(".reg") {
            names.declare_registers(tokens)?;
        } else if let Some(label) = tokens.peek().and_then(|token| token.strip_suffix(':')) {
            names.labels.insert(label, statements.len());
            tokens.take()?;
        } else {
            statements.push(tokens.statement()?);
        }
    }

    // An array without a length is the dynamic shared memory, and comes last.
    shared.sort_by_key(|variable| variable.bytes == 0);
    let mut end = SHARED_START;
    for variable in &shared {
        names.place(variable, &mut end);
    }
    kernel.static_shared_bytes = (end - SHARED_START) as u32;
    for statement in statements {
        tokens.line = statement.line;
        kernel.code.push(decode(&statement, &mut names)?);
    }
    Ok(Kernel { rows: names.rows, ..kernel })
}

#[derive(Clone)]
struct Variable<'a> {
    name: &'a str,
    alignment: usize,
    bytes: usize,
}

impl<'a> Variable<'a> {
    fn read(tokens: &mut Tokens<'a>) -> Parsed<Self> {
        let (mut alignment, mut bytes) = (1, 0);
        let name = loop {
            match tokens.take()? {
                // After the type, this is the alignment of what a pointer points at.
                ".align" if bytes > 0 => drop(tokens.number()?),
                ".align" => alignment = tokens.number()? as usize,
                ".ptr" | ".global" => {}
                word => match word.strip_prefix('.') {
                    Some(name) => bytes = type_bytes(name).ok_or(format!("unknown type `{word}`"))?,
                    None => break word,
                },
            }
        };
        let count = if tokens.skip("[") { tokens.list("]", Tokens::number)?.iter().sum::<u64>() } else { 1 };
        Ok(Self { name, alignment: alignment.max(bytes), bytes: bytes * count as usize })
    }
}

pub(super) struct Names<'a> {
    /// Single registers, and the stems of numbered ones.
    declared: HashSet<&'a str>,
    registers: HashMap<&'a str, Register>,
    constants: HashMap<u64, Register>,
    addresses: HashMap<&'a str, u64>,
    pub labels: HashMap<&'a str, usize>,
    rows: Vec<u64>,
}

impl<'a> Names<'a> {
    fn new() -> Self {
        Self {
            declared: HashSet::from(["_"]),
            registers: SPECIAL_REGISTERS.into_iter().zip(0..).collect(),
            constants: HashMap::new(),
            addresses: HashMap::new(),
            labels: HashMap::new(),
            rows: vec![0; SPECIAL_REGISTERS.len()],
        }
    }

    pub fn row(&mut self, operand: &Operand<'a>) -> Parsed<Register> {
        let name = match *operand {
            Operand::Number(value) => return Ok(self.constant(value)),
            Operand::Name(name) => name,
            _ => return Err(format!("expected a register or a number, found {operand:?}")),
        };
        if let Some(&address) = self.addresses.get(name) {
            return Ok(self.constant(address));
        }
        if !self.registers.contains_key(name) {
            if !self.declared.contains(name) && !self.declared.contains(name.trim_end_matches(char::is_numeric)) {
                return Err(format!("unknown name `{name}`"));
            }
            self.registers.insert(name, self.rows.len());
            self.rows.push(u64::MAX);
        }
        Ok(self.registers[name])
    }

    pub fn constant(&mut self, value: u64) -> Register {
        *self.constants.entry(value).or_insert_with(|| {
            self.rows.push(value);
            self.rows.len() - 1
        })
    }

    fn declare_registers(&mut self, tokens: &mut Tokens<'a>) -> Parsed<()> {
        let _type = tokens.take()?;
        self.declared.extend(tokens.list(";", |tokens| {
            let name = tokens.take()?;
            if tokens.skip("<") {
                tokens.list(">", Tokens::number)?;
            }
            Ok(name)
        })?);
        Ok(())
    }

    /// Puts a variable after `end`, and returns its address.
    fn place(&mut self, variable: &Variable<'a>, end: &mut usize) -> usize {
        let start = end.next_multiple_of(variable.alignment);
        self.addresses.insert(variable.name, start as u64);
        *end = start + variable.bytes;
        start
    }
}
