tilewright_add_module(mmt SOURCE mmt.py:mmt INPUTS ?x?x3200xf32 8640x3200xf16)
tilewright_add_module(mlp SOURCE mlp.py:Mlp INPUTS f32[batch,784])

add_test(NAME sample-mmt COMMAND "${TILEWRIGHT_EXECUTABLE}" run
  $<TARGET_PROPERTY:mmt,TILEWRIGHT_MODULE> --input 4x128x3200xf32 --input 8640x3200xf16)
add_test(NAME sample-mlp COMMAND "${TILEWRIGHT_EXECUTABLE}" run
  $<TARGET_PROPERTY:mlp,TILEWRIGHT_MODULE> --input 5x784xf32)
