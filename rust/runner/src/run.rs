//! One call of a program. Launches are queued, and run together when their results are needed.

use std::mem::{MaybeUninit, replace};

use smallvec::SmallVec;

use crate::arena::{self, Arena};
use crate::host::object;
use crate::program::{Limits, Stretch};
use crate::{Expression, Frame, Host, HostProgram, Numbers, Program, Queue, Register, Step, Value};

/// The host sees no signal while a queue runs.
const MOST_LAUNCHES: usize = 256;
const STACK_BYTES: usize = 1 << 15;
/// Past this between two blocks, fresh memory costs more than starting the team again.
const MOST_EARLY_BYTES: i64 = 1 << 18;

/// A small arena lies on the stack, where it takes no time to allocate.
#[repr(align(64))]
struct Stack(#[expect(dead_code)] [u8; STACK_BYTES]);

type HostStep<H> = Step<<H as Host>::Kernel, <H as Host>::Call, <H as Host>::Block>;
type HostStretch<H> = Stretch<<H as Host>::Kernel, <H as Host>::Call, <H as Host>::Block>;

impl<K, C, B> Program<K, C, B> {
    /// Runs the steps on a frame that holds the inputs, and leaves the results there.
    ///
    /// # Safety
    /// The frame has a place for every register, and the steps give each kernel the arguments that
    /// it was compiled for. The same holds for each block that the host enters.
    pub unsafe fn run<H: Host<Kernel = K, Call = C, Block = B>>(
        &self,
        host: &H,
        frame: &mut Frame<H>,
    ) -> Result<(), H::Error> {
        let mut stack = MaybeUninit::<Stack>::uninit();
        let mut pending = Pending {
            limits: self.limits,
            stack: stack.as_mut_ptr() as i64,
            scratch: None,
            queue: Queue::default(),
            queued: SmallVec::new(),
            released: SmallVec::new(),
            early_bytes: 0,
        };
        let mut run = Run {
            host,
            frame,
            pending: &mut pending,
        };
        let result = run.program(self);
        // What came before a failed step still happens, and its own failure comes first.
        run.flush().and(result)
    }
}

/// The tensor that a large arena lies in.
struct Scratch<Object> {
    tensor: Object,
    address: i64,
    bytes: i64,
}

/// The launches that are yet to run, and their memory. A call's blocks all share it.
struct Pending<'a, H: Host> {
    limits: Limits,
    stack: i64,
    scratch: Option<Scratch<H::Object>>,
    queue: Queue<'a>,
    queued: SmallVec<[&'a H::Kernel; 8]>,
    /// Dead tensors that a queued launch may yet use.
    released: SmallVec<[H::Object; 8]>,
    /// Allocated since the first of those died, and so added to the peak.
    early_bytes: i64,
}

impl<H: Host> Pending<'_, H> {
    fn release(&mut self, dead: Value<H::Object>) {
        if let Value::Object(object) = dead
            && !self.queued.is_empty()
        {
            self.released.push(object);
        }
    }
}

struct Run<'r, 'a, H: Host> {
    host: &'r H,
    frame: &'r mut Frame<H>,
    pending: &'r mut Pending<'a, H>,
}

impl<'a, H: Host<Call: 'a>> Run<'_, 'a, H> {
    fn program(&mut self, program: &'a HostProgram<H>) -> Result<(), H::Error> {
        let mut stretches = program.stretches.iter();
        stretches.try_for_each(|each| self.stretch(each))
    }

    fn stretch(&mut self, stretch: &'a HostStretch<H>) -> Result<(), H::Error> {
        if let Some(step) = &stretch.opening {
            self.step(step)?;
        }
        for (register, value) in &stretch.lets {
            self.define(*register, value)?;
        }
        if !stretch.allocates {
            return stretch.steps.iter().try_for_each(|step| self.step(step));
        }
        if let Some(arena) = stretch.fixed_arena.as_ref().and_then(|cell| cell.get()) {
            return self.with_arena(stretch, arena);
        }
        let arena = self.plan(stretch)?;
        match &stretch.fixed_arena {
            Some(cell) => self.with_arena(stretch, cell.get_or_init(|| arena)),
            None => self.with_arena(stretch, &arena),
        }
    }

    fn plan(&self, stretch: &HostStretch<H>) -> Result<Arena, H::Error> {
        let mut buffers = SmallVec::<[_; 16]>::new();
        for buffer in &stretch.private {
            let bytes = stretch.bytes_of(buffer).integer(self.host, self.frame)?;
            buffers.push((bytes, buffer.life.clone()));
        }
        Ok(arena::plan(buffers.into_iter(), self.pending.limits.arena))
    }

    fn with_arena(&mut self, stretch: &'a HostStretch<H>, arena: &Arena) -> Result<(), H::Error> {
        let base = self.memory_for(arena.bytes)?;
        let mut private = stretch.private.iter().zip(&arena.offsets).peekable();
        for (at, step) in stretch.steps.iter().enumerate() {
            match (step, private.next_if(|(buffer, _)| buffer.life.start == at)) {
                (Step::Allocate { buffer, .. }, Some((_, Some(offset)))) => {
                    self.frame[*buffer] = Value::Placed(base + offset);
                }
                _ => self.step(step)?,
            }
        }
        Ok(())
    }

    /// An arena takes the last one's memory if that fits it, as launches run in their order.
    fn memory_for(&mut self, bytes: i64) -> Result<i64, H::Error> {
        let pending = &mut *self.pending;
        if let Some(scratch) = &pending.scratch
            && (0..=pending.limits.arena).contains(&(scratch.bytes - bytes))
        {
            return Ok(scratch.address);
        }
        if let Some(scratch) = pending.scratch.take() {
            pending.release(Value::Object(scratch.tensor));
        }
        if bytes <= STACK_BYTES as i64 {
            return Ok(pending.stack);
        }
        self.make_room(bytes)?;
        let tensor = self.host.scratch(bytes)?;
        let address = self.host.address(&tensor)?;
        self.pending.scratch = Some(Scratch {
            tensor,
            address,
            bytes,
        });
        Ok(address)
    }

    /// Frees the dead tensors first, if an allocation would otherwise add too much to the peak.
    fn make_room(&mut self, bytes: i64) -> Result<(), H::Error> {
        let pending = &mut *self.pending;
        if !pending.released.is_empty() {
            pending.early_bytes = pending.early_bytes.saturating_add(bytes);
        }
        match pending.early_bytes > pending.limits.slack {
            true => self.flush(),
            false => Ok(()),
        }
    }

    fn step(&mut self, step: &'a HostStep<H>) -> Result<(), H::Error> {
        let host = self.host;
        match step {
            Step::Launch { mark, .. } | Step::Call { mark, .. } if host.is_watching() => {
                let mut alone = || self.take(step).and_then(|()| self.flush());
                match mark {
                    Some(mark) => host.watch(*mark, alone),
                    None => alone(),
                }
            }
            _ => self.take(step),
        }
    }

    fn take(&mut self, step: &'a HostStep<H>) -> Result<(), H::Error> {
        let host = self.host;
        match step {
            Step::Let(register, value) => self.define(*register, value)?,
            Step::Allocate { bytes, make, .. } => {
                if let Some(bytes) = bytes.as_ref().filter(|_| !self.pending.released.is_empty()) {
                    self.make_room(bytes.integer(host, self.frame)?)?;
                }
                host.call(make, self.frame)?;
            }
            Step::Reuse {
                buffer,
                old,
                restride,
            } => {
                self.frame[*buffer] = replace(&mut self.frame[*old], Value::Unset);
                if let (Some(call), Value::Object(_)) = (restride, &self.frame[*buffer]) {
                    host.call(call, self.frame)?;
                }
            }
            Step::Launch {
                kernel,
                tensors,
                numbers,
                ..
            } => self.launch(kernel, tensors, numbers)?,
            Step::Call {
                unless: Some(test), ..
            } if host.holds(test, self.frame)? => {}
            Step::Call { call, waits, .. } => {
                if *waits {
                    self.flush()?;
                    self.pending.scratch = None;
                }
                host.call(call, self.frame)?;
            }
            Step::Enter { block, dead } => self.enter(block, dead)?,
            Step::Release(registers) => self.release(registers),
        }
        Ok(())
    }

    fn release(&mut self, registers: &[Register]) {
        for register in registers {
            let dead = replace(&mut self.frame[*register], Value::Unset);
            self.pending.release(dead);
        }
    }

    fn enter(&mut self, block: &'a H::Block, dead: &[Register]) -> Result<(), H::Error> {
        if self.pending.early_bytes > MOST_EARLY_BYTES {
            self.flush()?;
        }
        let mut entered = self.host.enter(block, self.frame)?;
        self.release(dead);
        let mut inner = Run {
            host: &entered.host,
            frame: &mut entered.frame,
            pending: self.pending,
        };
        let result = inner.program(entered.program);
        let result = result.and_then(|()| H::leave(block, &entered, self.frame));
        for value in entered.frame {
            self.pending.release(value);
        }
        result
    }

    fn define(&mut self, register: Register, value: &Expression) -> Result<(), H::Error> {
        self.frame[register] = match value {
            Expression::Variable(other) => self.frame[*other].clone(),
            _ => Value::Integer(value.integer(self.host, self.frame)?),
        };
        Ok(())
    }

    fn launch(
        &mut self,
        kernel: &'a H::Kernel,
        tensors: &[Register],
        numbers: &Numbers,
    ) -> Result<(), H::Error> {
        let (host, code) = (self.host, kernel.as_ref());
        let words = self.pending.queue.give(tensors.len(), &numbers.words);
        for (word, &tensor) in words.iter_mut().zip(tensors) {
            *word = match self.frame[tensor] {
                Value::Placed(address) => address,
                _ => host.address(object(host, self.frame, tensor)?)?,
            };
        }
        for (at, number) in &numbers.computed {
            words[tensors.len() + at] = match *at < code.arity.1 {
                true => number.integer(host, self.frame)?,
                false => number.float(host, self.frame)?.to_bits() as i64,
            };
        }
        // SAFETY: the promise made to `Program::run`. The frame, `released` and `scratch`
        // keep the memory until the next flush.
        unsafe { self.pending.queue.launch(code) };
        self.pending.queued.push(kernel);
        if self.pending.queued.len() >= MOST_LAUNCHES {
            self.flush()?;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<(), H::Error> {
        if self.pending.queued.is_empty() {
            return Ok(());
        }
        let queue = &mut self.pending.queue;
        let failure = match queue.is_short() {
            true => queue.run(),
            false => self.host.wait_for(|| queue.run())?,
        };
        if let Some((at, check)) = failure {
            return Err(self.host.failed_check(self.pending.queued[at], check));
        }
        self.pending.queued.clear();
        self.pending.released.clear();
        self.pending.early_bytes = 0;
        Ok(())
    }
}
