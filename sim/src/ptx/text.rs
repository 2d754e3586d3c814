//! Splits PTX text into entries, scopes and statements, without interpreting instructions.

use std::collections::HashMap;

use crate::fault::{Result, ensure, fault};

/// One instruction or directive, without its semicolon.
#[derive(Clone, Copy)]
pub(super) struct Statement<'a> {
    pub line: u32,
    pub scope: usize,
    pub text: &'a str,
}

/// A pair of braces.
#[derive(Default)]
pub(super) struct Scope<'a> {
    pub parent: Option<usize>,
    /// The type of each register, or of each family such as `%r<9>`.
    pub registers: HashMap<&'a str, &'a str>,
    pub labels: HashMap<&'a str, u32>,
    pub branch_tables: HashMap<&'a str, &'a str>,
}

#[derive(Default)]
pub(super) struct Entry<'a> {
    pub name: &'a str,
    pub params: Vec<&'a str>,
    /// The directives between the parameters and the body.
    pub tuning: &'a str,
    pub shared: Vec<&'a str>,
    pub scopes: Vec<Scope<'a>>,
    pub instructions: Vec<Statement<'a>>,
}

/// Removes comments and the debugging directives that end with their line. Line numbers are kept.
pub(super) fn strip(ptx: &str) -> String {
    let mut clean = String::with_capacity(ptx.len());
    let mut in_comment = false;
    for mut line in ptx.lines() {
        if matches!(line.split_whitespace().next(), Some(".loc" | ".file")) {
            line = "";
        }
        while !line.is_empty() {
            if in_comment {
                (in_comment, line) = line.split_once("*/").map_or((true, ""), |(_, rest)| (false, rest));
            } else {
                let code = line.split_once("//").map_or(line, |(code, _)| code);
                let opening = code.find("/*");
                clean.push_str(&code[..opening.unwrap_or(code.len())]);
                (in_comment, line) = opening.map_or((false, ""), |at| (true, &line[at + 2..]));
            }
        }
        clean.push('\n');
    }
    clean
}

struct Scanner<'a> {
    rest: &'a str,
    line: u32,
}

impl<'a> Scanner<'a> {
    fn take(&mut self, len: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(len);
        self.line += taken.bytes().filter(|byte| *byte == b'\n').count() as u32;
        self.rest = rest;
        taken
    }

    fn skip_space(&mut self) {
        self.take(self.rest.len() - self.rest.trim_start().len());
    }

    /// The text before the next `end`, which is consumed too.
    fn until(&mut self, end: char) -> Result<&'a str> {
        let at = self.rest.find(end).ok_or_else(|| fault!(Unsupported, "line {}: `{end}` is missing", self.line))?;
        Ok(self.take(at + 1)[..at].trim())
    }

    fn label(&mut self) -> Option<&'a str> {
        let len = self.rest.find(|c: char| !(c.is_ascii_alphanumeric() || "_$%".contains(c)))?;
        (len > 0 && self.rest[len..].starts_with(':')).then(|| &self.take(len + 1)[..len])
    }

    fn entry(&mut self, shared: Vec<&'a str>) -> Result<Entry<'a>> {
        let name = self.until('(')?;
        let params = self.until(')')?.split(',').filter(|param| !param.is_empty()).collect();
        let tuning = self.until('{')?;
        let mut entry = Entry { name, params, tuning, shared, scopes: vec![Scope::default()], instructions: vec![] };
        let mut open = Some(0);
        while let Some(scope) = open {
            self.skip_space();
            if self.rest.starts_with('{') {
                self.take(1);
                open = Some(entry.scopes.len());
                entry.scopes.push(Scope { parent: Some(scope), ..Scope::default() });
            } else if self.rest.starts_with('}') {
                self.take(1);
                open = entry.scopes[scope].parent;
            } else if let Some(label) = self.label() {
                self.skip_space();
                if self.rest.starts_with(".branchtargets") {
                    entry.scopes[scope].branch_tables.insert(label, &self.until(';')?[".branchtargets".len()..]);
                } else {
                    entry.scopes[scope].labels.insert(label, entry.instructions.len() as u32);
                }
            } else {
                entry.add(Statement { line: self.line, scope, text: self.until(';')? })?;
            }
        }
        Ok(entry)
    }
}

impl<'a> Entry<'a> {
    fn add(&mut self, statement: Statement<'a>) -> Result {
        let Statement { line, scope, text } = statement;
        if let Some(declaration) = text.strip_prefix(".reg") {
            let (kind, names) = declaration.trim_start().split_once(char::is_whitespace).unwrap_or_default();
            for name in names.split(',') {
                let family = name.split_once('<').map_or(name, |(family, _)| family);
                self.scopes[scope].registers.insert(family.trim(), kind);
            }
        } else if text.starts_with(".shared") {
            self.shared.push(text);
        } else if !(text.is_empty() || text.starts_with(".pragma")) {
            ensure!(!text.starts_with('.'), Unsupported, "line {line}: unknown directive `{text}`");
            self.instructions.push(statement);
        }
        Ok(())
    }
}

/// The module's target and its entries. Other declarations are skipped, so that a use of one is what fails.
pub(super) fn split(clean: &str) -> Result<(&str, Vec<Entry<'_>>)> {
    let mut scanner = Scanner { rest: clean, line: 1 };
    let (mut target, mut shared, mut entries) = ("", vec![], vec![]);
    loop {
        scanner.skip_space();
        let Some(word) = scanner.rest.split_whitespace().next() else { return Ok((target, entries)) };
        scanner.take(word.len());
        match word {
            ".target" => target = scanner.until('\n')?,
            ".shared" => shared.push(scanner.until(';')?),
            ".entry" => entries.push(scanner.entry(shared.clone())?),
            _ => {}
        }
    }
}

/// Splits at the commas that no bracket encloses.
pub(super) fn split_list(text: &str) -> Vec<&str> {
    let mut depth = 0;
    let is_separator = |c| {
        depth += i32::from(matches!(c, '[' | '{')) - i32::from(matches!(c, ']' | '}'));
        c == ',' && depth == 0
    };
    text.split(is_separator).map(str::trim).filter(|item| !item.is_empty()).collect()
}

/// An integer literal, or the bits of a hexadecimal floating-point one.
pub(super) fn literal(text: &str) -> Option<i64> {
    let text = text.trim();
    if let Some(positive) = text.strip_prefix('-') {
        return literal(positive).map(i64::wrapping_neg);
    }
    let (digits, radix) = match text.get(..2) {
        Some("0x" | "0X" | "0f" | "0F") => (&text[2..], 16),
        Some("0b") => (&text[2..], 2),
        _ => (text, if text.starts_with('0') { 8 } else { 10 }),
    };
    u64::from_str_radix(digits.trim_end_matches('U'), radix).ok().map(|value| value as i64)
}
