# A loop of its own on the quick-start task.
run:
  loop: ${here}/best_of_n.py:train
