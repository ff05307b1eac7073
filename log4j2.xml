<?xml version="1.0" encoding="UTF-8"?>
<!-- Logs what workers print and whatever goes wrong, and nothing for a call that succeeds. -->
<Configuration>
  <Properties>
    <Property name="line">%d{ISO8601} %-5p %t - %m%n</Property>
  </Properties>
  <Appenders>
    <Console name="console">
      <PatternLayout pattern="${line}"/>
    </Console>
    <RollingFile name="file" fileName="${env:LOG_LOCATION:-logs}/ts_log.log"
                 filePattern="${env:LOG_LOCATION:-logs}/ts_log.%i.log">
      <PatternLayout pattern="${line}"/>
      <SizeBasedTriggeringPolicy size="50 MB"/>
    </RollingFile>
  </Appenders>
  <Loggers>
    <!-- A worker's stdout arrives at info, and the reason for a failed load is there. -->
    <Logger name="MODEL_LOG" level="info">
      <RegexFilter regex="Backend received inference at: \d+" onMatch="DENY" onMismatch="NEUTRAL"/>
    </Logger>
    <Logger name="io.netty" level="error"/>
    <Logger name="org.apache" level="off"/>
    <Root level="warn">
      <AppenderRef ref="console"/>
      <AppenderRef ref="file"/>
    </Root>
  </Loggers>
</Configuration>
