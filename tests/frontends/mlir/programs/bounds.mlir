// A comment names each line that can fail, for the tests.
!row = memref<?xi32>
!part = memref<?xi32, strided<[?], offset: ?>>
!table = memref<?x?xi32>
!slice = memref<?x?xi32, strided<[?, 1], offset: ?>>

func.func @load(%x: !row, %i: index) -> i32 {
  %v = memref.load %x[%i] : !row // load
  return %v : i32
}

func.func @store(%x: !table, %i: index, %j: index) {
  %one = arith.constant 1 : i32
  affine.store %one, %x[symbol(%i), symbol(%j) + 1] : !table // store
  return
}

func.func @fill(%x: !row, %from: index, %to: index, %step: index) {
  %one = arith.constant 1 : i32
  scf.for %i = %from to %to step %step { // step
    memref.store %one, %x[%i] : !row // fill
  }
  return
}

func.func @scatter(%x: !row, %places: !row) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %n = memref.dim %places, %c0 : !row
  scf.parallel (%i) = (%c0) to (%n) step (%c1) {
    %place = memref.load %places[%i] : !row
    %at = arith.index_cast %place : i32 to index
    memref.store %place, %x[%at] : !row // scatter
  }
  return
}

func.func @search(%x: !row) -> index {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0 : i32
  cf.br ^test(%c0 : index)
^test(%i: index):
  %v = memref.load %x[%i] : !row // search
  %next = arith.addi %i, %c1 : index
  %goes_on = arith.cmpi eq, %v, %zero : i32
  cf.cond_br %goes_on, ^test(%next : index), ^found
^found:
  return %i : index
}

func.func @either(%x: !row, %y: !row, %first: i1, %i: index) -> i32 {
  %chosen = arith.select %first, %x, %y : !row
  %v = memref.load %chosen[%i] : !row // either
  return %v : i32
}

func.func @local(%i: index, %n: index) {
  %one = arith.constant 1 : i32
  %few = memref.alloca() : memref<4xi32>
  memref.store %one, %few[%i] : memref<4xi32> // alloca
  %some = memref.alloca(%n, %n) : !table // size
  memref.store %one, %some[%i, %i] : !table // heap
  return
}

func.func @subview(%x: !row, %y: !row, %from: index, %n: index, %step: index) {
  %part = memref.subview %x[%from] [%n] [%step] : !row to !part // subview
  memref.copy %part, %y : !part to !row // copy
  return
}

func.func @reinterpret(%x: !row, %from: index, %n: index, %step: index) {
  %one = arith.constant 1 : i32
  %part = memref.reinterpret_cast %x to offset: [%from], sizes: [%n], strides: [%step] // layout
      : !row to !part
  linalg.fill ins(%one : i32) outs(%part : !part)
  return
}

func.func @expand(%x: !row, %m: index, %n: index) {
  %all = memref.expand_shape %x [[0, 1]] output_shape [%m, %n] : !row into !table // expand
  return
}

func.func @collapse(%x: !slice) {
  %one = arith.constant 1 : i32
  %all = memref.collapse_shape %x [[0, 1]] // collapse
      : !slice into !part
  linalg.fill ins(%one : i32) outs(%all : !part)
  return
}

func.func @base(%x: !row) -> i32 {
  %base, %offset, %size, %stride = memref.extract_strided_metadata %x
      : !row -> memref<i32>, index, index, index
  %v = memref.load %base[] : memref<i32> // base
  return %v : i32
}

func.func @dim(%x: !table, %axis: index) -> index {
  %n = memref.dim %x, %axis : !table // dim
  return %n : index
}

func.func @reverse(%x: !row, %y: !row) {
  linalg.generic {iterator_types = ["parallel"], // linalg
                  indexing_maps = [affine_map<(i) -> (3 - i)>, affine_map<(i) -> (i)>]}
      ins(%x : !row) outs(%y : !row) {
  ^body(%a: i32, %b: i32):
    linalg.yield %a : i32
  }
  return
}

func.func @kernel(%x: !row, %n: index) {
  %c1 = arith.constant 1 : index
  %c32 = arith.constant 32 : index
  %one = arith.constant 1 : i32
  %groups = arith.ceildivsi %n, %c32 : index
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %groups, %gy = %c1, %gz = %c1) // launch
             threads(%tx, %ty, %tz) in (%sx = %c32, %sy = %c1, %sz = %c1) {
    %i = gpu.global_id x
    %is_real = arith.cmpi slt, %i, %n : index
    scf.if %is_real {
      memref.store %one, %x[%i] : !row // kernel
    }
    gpu.terminator
  }
  return
}

func.func @permute(%x: !row, %threads: index) {
  %c1 = arith.constant 1 : index
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
             threads(%tx, %ty, %tz) in (%sx = %threads, %sy = %c1, %sz = %c1)
             workgroup(%tile: memref<4xi32, 3>) {
    %v = memref.load %x[%tx] : !row // before
    memref.store %v, %tile[%tx] : memref<4xi32, 3>
    gpu.barrier
    %at = arith.index_cast %v : i32 to index
    %w = memref.load %tile[%at] : memref<4xi32, 3> // shared
    memref.store %w, %x[%tx] : !row
    gpu.terminator
  }
  return
}

func.func @recurse(%x: !row, %i: index, %depth: index) -> i32 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %is_last = arith.cmpi eq, %depth, %c0 : index
  %r = scf.if %is_last -> i32 {
    %v = memref.load %x[%i] : !row // callee
    scf.yield %v : i32
  } else {
    %less = arith.subi %depth, %c1 : index
    %v = func.call @recurse(%x, %i, %less) : (!row, index, index) -> i32 // recursion
    scf.yield %v : i32
  }
  return %r : i32
}

func.func @free(%early: i1, %uses: i1, %passes: index) -> i32 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %one = arith.constant 1 : i32
  %first = memref.alloc() : memref<i32>
  memref.store %one, %first[] : memref<i32>
  %last = scf.for %i = %c0 to %passes step %c1 iter_args(%old = %first) -> memref<i32> {
    %new = memref.alloc() : memref<i32>
    %v = memref.load %old[] : memref<i32>
    %w = arith.addi %v, %v : i32
    memref.store %w, %new[] : memref<i32>
    memref.dealloc %old : memref<i32>
    scf.yield %new : memref<i32>
  }
  %r = memref.load %last[] : memref<i32>
  scf.if %early {
    memref.dealloc %last : memref<i32>
  }
  scf.if %uses {
    memref.store %one, %first[] : memref<i32> // freed
  }
  memref.dealloc %last : memref<i32> // twice
  return %r : i32
}
