<?xml version="1.0" encoding="UTF-8"?>
<!-- AIO at the sizes of Mofrad and Chang (2018), with a genetic algorithm as its second
     population. Try: jaxswarm run examples/aio.xml -f rastrigin -->
<data>
  <optimizer>aio</optimizer>
  <algorithm name="particles">
    <!-- These hold for the whole search, so one population states them. -->
    <dimension>30</dimension>
    <population>50</population>
    <max_iteration>10000</max_iteration>
    <tdr_factor>5</tdr_factor>
    <elite_factor>2/3</elite_factor>
    <reward_rate>0.1</reward_rate>
    <penalty_rate>0.1</penalty_rate>

    <method>pso</method>
    <maximum_weight>0.9</maximum_weight>
    <minimum_weight>0.4</minimum_weight>
    <acceleration_coefficient_1>1.49445</acceleration_coefficient_1>
    <acceleration_coefficient_2>1.49445</acceleration_coefficient_2>
  </algorithm>
  <algorithm name="genes">
    <method>ga</method>
    <crossover_rate>0.9</crossover_rate>
    <mutation_rate>0.01</mutation_rate>
  </algorithm>
</data>
