// out[i, j] = x[i, j + 1] - x[i, j], through a buffer that each iteration has to itself.
func.func @differences(%x: memref<90x61xf64>, %out: memref<90x60xf64>) {
  affine.for %i = 0 to 90 {
    affine.for %j = 0 to 60 {
      %pair = memref.alloca() : memref<2xf64>
      affine.for %k = 0 to 2 {
        %v = affine.load %x[%i, %j + %k] : memref<90x61xf64>
        affine.store %v, %pair[1 - %k] : memref<2xf64>
      }
      %right = affine.load %pair[0] : memref<2xf64>
      %left = affine.load %pair[1] : memref<2xf64>
      %step = arith.subf %right, %left : f64
      affine.store %step, %out[%i, %j] : memref<90x60xf64>
    }
  }
  return
}

// Each element becomes the largest so far, so no two iterations can run at once.
func.func @records(%x: memref<200xi32>) {
  affine.for %i = 0 to 199 {
    %best = affine.load %x[%i] : memref<200xi32>
    %next = affine.load %x[%i + 1] : memref<200xi32>
    %larger = arith.maxsi %best, %next : i32
    affine.store %larger, %x[%i + 1] : memref<200xi32>
  }
  return
}

!odd = memref<3xindex, strided<[2], offset: 1>>

func.func private @element(%view: !odd, %at: index) -> index {
  %v = memref.load %view[%at] : !odd
  return %v : index
}

// x[t] = t * (2 * x[t] + 1), from a thread's own table, through a view and a call.
func.func @multiples(%x: memref<48xindex>) {
  %one = index.constant 1
  %threads = index.constant 48
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %one, %gy = %one, %gz = %one)
             threads(%t, %ty, %tz) in (%sx = %threads, %sy = %one, %sz = %one) {
    %table = memref.alloca() : memref<6xindex>
    affine.for %k = 0 to 6 {
      %multiple = index.mul %k, %t
      affine.store %multiple, %table[%k] : memref<6xindex>
    }
    %odd = memref.subview %table[1] [3] [2] : memref<6xindex> to !odd
    %at = memref.load %x[%t] : memref<48xindex>
    %v = func.call @element(%odd, %at) : (!odd, index) -> index
    memref.store %v, %x[%t] : memref<48xindex>
    gpu.terminator
  }
  return
}
